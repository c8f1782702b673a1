"""Runs on disk, and their copies in the index and MLflow. Nothing here imports torch."""
