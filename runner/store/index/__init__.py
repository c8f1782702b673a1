"""The SQLite index: a copy of the run directories that is quick to query."""
