"""FLUX.1: dev and schnell, Fill, and Kontext."""
