"""Images with a label each: class folders, CSV files, tfds data sets and generated portraits."""
