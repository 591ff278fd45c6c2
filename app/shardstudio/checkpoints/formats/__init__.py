"""The forms in which weights are stored."""
