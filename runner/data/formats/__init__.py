"""Readers of label formats, and the rules that divide a data set into splits."""
