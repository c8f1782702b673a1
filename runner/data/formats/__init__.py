"""Readers of label formats, and the rules that divide a data set into splits.

A detection data set is read in four steps. `registry.recognise` finds its format and returns a `Layout` of subsets.
`splits.assign_splits` assigns those to `train`, `val` and `test`. Each subset's `read` parses its label files, and
passes them through `validate.LabelChecker` to get `Labels`. `cache.read_subset` keeps that result for the next time.
"""
