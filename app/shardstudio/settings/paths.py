"""Where the app keeps its own files."""

from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parents[1]
ASSETS = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parents[1] / "assets"


def cache_dir() -> Path:
    return platformdirs.user_cache_path("shardstudio", appauthor=False)


def log_file() -> Path:
    return platformdirs.user_log_path("shardstudio", appauthor=False) / "workers.log"


def default_config_file() -> Path:
    return platformdirs.user_config_path("shardstudio", appauthor=False) / "config.toml"
