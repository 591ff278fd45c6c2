"""Masks, and the cutting and pasting round an inpainting model."""
