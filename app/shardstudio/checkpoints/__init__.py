"""Finds models on the Hub or on disk and says what they are made of, without torch."""

from shardstudio.checkpoints.resolve import Selection, describe, resolve
from shardstudio.checkpoints.stack import Part, Stack

__all__ = ["Part", "Selection", "Stack", "describe", "resolve"]
