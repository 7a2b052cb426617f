"""The training step. Everything here is traced by JAX, and does no I/O."""
