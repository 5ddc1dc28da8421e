"""The code that runs on the cluster. Every worker imports it, so it stays light."""
