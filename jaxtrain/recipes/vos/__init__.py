"""Video object segmentation with AOT (Yang, Wei and Yang, 2021) and DeAOT (Yang and Yang, 2022)."""
