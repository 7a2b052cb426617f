"""Layers and operations that recipes share. Arrays are channels-last and keep the dtype of their input."""
