"""What is loaded on the GPUs, and the worker processes that hold it."""
