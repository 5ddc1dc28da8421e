"""A cluster inside a Slurm job."""
