"""The Task contract, and what trains a task. Start at loop.py, which calls step.py."""
