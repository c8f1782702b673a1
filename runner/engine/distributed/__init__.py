"""Start the ranks of a run, and let them talk to each other."""
