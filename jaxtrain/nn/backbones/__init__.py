"""Backbones that recipes share. Their parameters have the names of the PyTorch originals, whose weights they load."""
