"""Label formats, images, augmentation and the generated shapes set."""
