"""Import, snapshot and hash the user's code."""
