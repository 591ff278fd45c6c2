"""What a server keeps in --data-dir: jobs, their inputs, and the index of History.

docs/formats.md describes the files.
"""

from shardstudio.store.history import OWNER
from shardstudio.store.store import Store

__all__ = ["OWNER", "Store"]
