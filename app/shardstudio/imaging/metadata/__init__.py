"""The settings inside pictures: ours, and other tools'."""
