"""Images of predictions, and charts of scores."""
