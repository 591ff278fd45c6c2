"""The cards and links that a plan is made for."""
