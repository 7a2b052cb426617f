"""Video deblurring with PVDNet."""
