"""Tracking objects as points: CenterTrack, with history attention, CenterFusion and PAD-Net."""
