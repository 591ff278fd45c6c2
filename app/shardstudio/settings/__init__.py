"""One frozen Settings, read from flags, ``SHARD_`` variables and a TOML file."""

from shardstudio.settings.fields import (
    COMPONENTS,
    OPTIONS,
    Hardware,
    Limits,
    Settings,
    StrategyName,
    is_loopback,
)
from shardstudio.settings.forms import VIRTUAL_GPU_BYTES
from shardstudio.settings.labels import COMPONENT_LABELS, LABELS, setting_text
from shardstudio.settings.paths import ASSETS, cache_dir, default_config_file, log_file
from shardstudio.settings.sources import load, naming_the_file
from shardstudio.settings.tab_choices import restore_hardware, save_hardware

__all__ = [
    "ASSETS",
    "COMPONENTS",
    "COMPONENT_LABELS",
    "LABELS",
    "OPTIONS",
    "VIRTUAL_GPU_BYTES",
    "Hardware",
    "Limits",
    "Settings",
    "StrategyName",
    "cache_dir",
    "default_config_file",
    "is_loopback",
    "load",
    "log_file",
    "naming_the_file",
    "restore_hardware",
    "save_hardware",
    "setting_text",
]
