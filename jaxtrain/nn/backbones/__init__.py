"""Networks that recipes build on, under the tensor names of their PyTorch originals."""
