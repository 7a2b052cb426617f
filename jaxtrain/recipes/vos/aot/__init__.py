"""The AOT and DeAOT model family (Yang et al., 2021 and 2022)."""
