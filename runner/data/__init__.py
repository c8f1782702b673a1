"""Image data for the built-in tasks: label formats, archives, decoding, augmentation and data sets."""
