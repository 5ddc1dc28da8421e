"""A cluster on machines that the caller can reach with ssh."""
