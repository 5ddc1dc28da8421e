"""A Ray cluster that is already running, reached through its Jobs API."""
