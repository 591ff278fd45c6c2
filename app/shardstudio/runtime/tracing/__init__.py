"""Runs a network's real class on shapes alone, and makes the profile that the planner reads."""
