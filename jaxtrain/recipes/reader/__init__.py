"""Extractive question answering over many passages: the reader of R2-D2."""
