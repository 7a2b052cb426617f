"""Object detection with FreeYOLO."""
