"""Checks and completes a request before it becomes a job."""
