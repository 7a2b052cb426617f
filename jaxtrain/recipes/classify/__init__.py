"""Image classification and regression."""
