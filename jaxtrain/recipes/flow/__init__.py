"""Optical flow with LiteFlowNet: a supervised teacher, and a student that is robust to blur."""
