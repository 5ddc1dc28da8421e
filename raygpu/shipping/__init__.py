"""Getting code and packages to a cluster's nodes."""
