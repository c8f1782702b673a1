"""Label formats, archives, images, augmentation and the generated shapes set."""
