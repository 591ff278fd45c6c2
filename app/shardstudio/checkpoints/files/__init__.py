"""Tells what a folder or a single file is, and where its weights are."""
