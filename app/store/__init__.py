"""What a server keeps in --data-dir: jobs, their inputs, and the index of History.

docs/formats.md describes the files.
"""

from app.store.history import OWNER
from app.store.store import Store

__all__ = ["OWNER", "Store"]
