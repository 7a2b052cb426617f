"""ImageNet networks up to stride 16, under the tensor names of their PyTorch originals.

Each maps images (B, H, W, 3), and one dropout key per example or None, to a list of maps.
"""
