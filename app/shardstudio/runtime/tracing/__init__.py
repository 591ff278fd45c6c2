"""Runs a network's real class on shapes alone, and makes the profile that the planner reads."""

from shardstudio.runtime.tracing.tracer import layout, trace

__all__ = ["layout", "trace"]
