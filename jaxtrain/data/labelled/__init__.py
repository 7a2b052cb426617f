"""Images with image-level labels, from class folders, CSV files, tfds data sets or generated shapes."""
