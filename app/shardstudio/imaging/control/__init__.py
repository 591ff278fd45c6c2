"""Control maps that need no model."""
