"""The path under which SLURM jobs that are already queued have pickled `Options`."""

from runner.launch.options import Options

__all__ = ["Options"]
