"""What travels between a caller and a cluster."""
