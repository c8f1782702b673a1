"""Read, merge, validate and identify configs. Nothing here imports torch."""
