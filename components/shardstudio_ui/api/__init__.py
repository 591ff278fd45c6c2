"""Gradio's API."""
