"""Z-Image, Turbo and base, and its Union ControlNet."""
