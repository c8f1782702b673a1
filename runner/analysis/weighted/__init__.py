"""Score the built-in heads on resamples: match once, and count each image as often as it is drawn."""
