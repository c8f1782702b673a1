"""Find a learning rate, and replay a failed step."""
