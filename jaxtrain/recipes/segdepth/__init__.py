"""Semi-supervised segmentation with self-supervised depth."""
