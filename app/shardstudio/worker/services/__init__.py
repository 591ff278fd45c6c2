"""What a worker can do besides drawing with a plan."""
