"""Trained weights: choosing them, reading their files, and converting between Flax's and PyTorch's layouts."""
