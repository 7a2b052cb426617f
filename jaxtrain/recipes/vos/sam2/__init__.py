"""The SAM 2.1 model family (Ravi et al., 2024). Modules carry the tensor names of its files on the Hugging Face hub."""
