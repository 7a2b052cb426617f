"""Host-side work between training steps. `standard.py` lists the hooks of every run, in order."""
