"""The host-side input pipeline: file formats, augmentation, synthetic data and the batch loader."""
