"""Qwen-Image, its Union ControlNet, and Qwen-Image-Edit."""
