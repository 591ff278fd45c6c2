"""The queue, and the worker groups and their lifetimes. It never imports torch."""

from shardstudio.engine.engine import Engine
from shardstudio.engine.queue.job import Job
from shardstudio.store import OWNER

__all__ = ["OWNER", "Engine", "Job"]
