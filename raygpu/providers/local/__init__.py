"""A Ray cluster on this machine, with real or simulated GPUs."""
