"""The training engine. It knows no recipe and no network."""
