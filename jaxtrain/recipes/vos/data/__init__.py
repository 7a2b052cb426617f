"""Videos with masks: their layouts on disk, and the training clips that are sampled from them."""
