"""Train a grid of configs on this machine, and submit runs to a SLURM cluster."""
