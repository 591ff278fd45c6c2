"""Makes Gradio's sessions cheap, as a plain HTTP client starts one with every call."""

from typing import Any

from gradio.blocks import BlocksConfig


class _Config(BlocksConfig):
    def __copy__(self) -> Any:
        copy = super().__copy__()
        copy.config_for_block = lambda *_: {}
        return copy


def without_deep_links(blocks: Any) -> None:
    """Each session would describe every component anew, on the event loop, and keep the result.

    Only deep links read those descriptions, and the guard closes their route.
    """
    blocks.default_config.__class__ = _Config
