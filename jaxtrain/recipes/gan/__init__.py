"""Lightweight GAN (Liu et al., 2021), in the two versions of Phil Wang's implementation."""
