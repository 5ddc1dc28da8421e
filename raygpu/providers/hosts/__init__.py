"""What the providers share that run commands on other machines."""
