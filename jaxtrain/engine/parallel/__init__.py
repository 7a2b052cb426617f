"""Data parallelism over devices, and distributed training over hosts."""
