"""Steps in before Gradio converts an event's inputs, since its own refusals name no cause."""

from collections.abc import Callable
from typing import Any

Hook = Callable[[Any, list[Any], Any], list[Any]]  # from a handler, its values and the session


def intercept(blocks: Any, hook: Hook) -> None:
    """Gradio has no hook of its own for this."""
    preprocess = blocks.preprocess_data

    async def hooked(function: Any, values: list[Any], session: Any, *rest: Any) -> Any:
        return await preprocess(function, hook(function, values, session), session, *rest)

    blocks.preprocess_data = hooked


def converted_by(convert: Callable[[Any], Any], widget: Any) -> Any:
    """In place of the widget's own conversion. A subclass would make Gradio write a stub file."""
    widget.preprocess = convert
    return widget


def keep_conversions(function: Any, values: list[Any], session: Any) -> list[Any]:
    """A hook. Gradio makes a widget anew for a session whenever it is among an event's outputs."""
    for widget in function.inputs:
        if "preprocess" in vars(widget) and widget._id in session:
            converted_by(widget.preprocess, session[widget._id])
    return values
