"""Optimizers, learning-rate schedules, weight averages and frozen parameters."""
