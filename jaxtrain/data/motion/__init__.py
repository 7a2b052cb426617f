"""Video training data: blurry and sharp pairs on disk, or motion and blur synthesised from photographs and videos."""
