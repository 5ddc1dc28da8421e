"""GPU types, what this machine has, and what a launch asks for."""
