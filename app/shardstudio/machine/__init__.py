"""What this computer has: its GPUs' readings, its host memory and its build of torch."""
