"""Shard Studio: drawing, inpainting and editing with Flux and SDXL, sharded over several GPUs."""

__version__ = "0.1.0"
