"""Krea 2, Turbo and Raw."""
