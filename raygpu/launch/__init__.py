"""Launching a function, and following its run."""
