"""The copy of each run in MLflow."""
