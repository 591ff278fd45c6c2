"""Where a worker process begins. The engine imports this, so it must import nothing heavy.

A child imports the module that holds its target. In the engine, that would cost each worker the
engine's own imports, OpenCV among them.
"""

import gc
from multiprocessing.connection import Connection

from shardstudio.protocol import Setup


def work(connection: Connection, setup: Setup) -> None:
    gc.freeze()  # after a fork, a collection would copy every inherited page
    from shardstudio.worker.main import main  # runs in the child alone

    main(connection, setup)
