"""Runs the app from a checkout in which nothing is installed but its requirements."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[:0] = [str(Path(__file__).resolve().parent / root) for root in ("app", "components")]
    from shardstudio.cli.main import main

    sys.exit(main())
