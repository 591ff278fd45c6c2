"""Applies LoRAs to loaded models, however their weights are kept. Those weights never change."""

from app.worker.loras.active import Loras

__all__ = ["Loras"]
