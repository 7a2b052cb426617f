"""Optical flow from a supervised teacher, and a student that blur does not disturb."""
