"""Signals, child processes, atomic writes and the machine's limits. Nothing here imports torch."""
