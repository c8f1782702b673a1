"""Run directories, and their copies in the SQLite index and in MLflow. Nothing here imports torch."""
