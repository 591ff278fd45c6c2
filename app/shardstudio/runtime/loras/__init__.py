"""Applies LoRAs to loaded models, however their weights are kept. Those weights never change."""
