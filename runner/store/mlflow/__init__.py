"""Copy runs to MLflow. A child process does the copying, so that MLflow cannot stall or fail training."""
