"""Clusters by name: configs, records, and running the entry point on one."""
