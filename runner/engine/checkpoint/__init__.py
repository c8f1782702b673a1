"""Save, load and recover the state of a run."""
