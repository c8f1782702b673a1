"""Turn a task's data sets into each rank's micro-batches."""
