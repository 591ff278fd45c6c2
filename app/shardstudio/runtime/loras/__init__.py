"""Applies LoRAs to loaded models, however their weights are kept. Those weights never change."""

from shardstudio.runtime.loras.active import Loras

__all__ = ["Loras"]
