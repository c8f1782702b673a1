"""A trained model outside training: predictions for files, and exports."""
