"""Tries arrangements and strategies, and chooses among them."""
