"""The built-in tasks, written against the public API like any user's."""
