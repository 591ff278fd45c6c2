"""Accepted jobs, from their turn to their saved pictures."""
