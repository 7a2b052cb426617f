"""Recovering images from a frozen classifier and the statistics of its training data."""
