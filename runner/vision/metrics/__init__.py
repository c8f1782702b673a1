"""Scores for boxes, classes, pairs and keypoints."""
