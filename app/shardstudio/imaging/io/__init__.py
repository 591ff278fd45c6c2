"""Reads pictures, however they were saved."""
