"""Grids of runs, and sending runs to a SLURM cluster."""
