"""Report progress and statistics, and call the user's callbacks."""
