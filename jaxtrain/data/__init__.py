"""Host-side data: files, augmentation, generated scenes and the loader."""
