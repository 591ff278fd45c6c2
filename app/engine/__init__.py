"""The queue, and the worker groups and their lifetimes. It never imports torch."""

from app.engine.engine import Engine
from app.engine.job import Job
from app.store import OWNER

__all__ = ["OWNER", "Engine", "Job"]
