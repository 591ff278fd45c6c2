"""What every view needs: the engine, the asking visitor, and errors shown as text."""

import contextlib
import functools
import html
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gradio as gr

from shardstudio.engine import OWNER, Engine
from shardstudio.engine.status import Watcher
from shardstudio.errors import StudioError, without_secrets
from shardstudio.settings import Settings
from shardstudio_ui.downloads import Downloads
from shardstudio_ui.files import Files
from shardstudio_ui.stored_pictures import StoredPictures

Form = dict[str, Any]  # components by name, or their values by the same names
PRIVATE: dict[str, Any] = {
    "api_visibility": "private",
    "show_progress": "hidden",
    "show_progress_on": [],  # hidden or not, the page reads a progress target back at each event
}


@dataclass(frozen=True)
class Studio:
    settings: Settings
    engine: Engine
    watcher: Watcher
    files: Files

    @functools.cached_property
    def pictures(self) -> StoredPictures:
        return StoredPictures(self.engine, self.files)

    @functools.cached_property
    def downloads(self) -> Downloads:
        return Downloads(self.engine, self.files)

    def choices(
        self, kind: str, owner: bool = False, family: str | None = None
    ) -> list[tuple[str, str]]:
        """The page is built with a visitor's, and the owner's arrive when a list is opened."""
        listed = self.engine.resolver.choices(kind, owner or not self.settings.shared)
        return [(choice.title, choice.name) for choice in listed if choice.suits(family)]


def visitor_of(request: gr.Request) -> str:
    return request.request.state.visitor


def is_owner(request: gr.Request) -> bool:
    return visitor_of(request) == OWNER


def error(text: str) -> Exception:
    """Gradio renders an error's text as markup."""
    return gr.Error(html.escape(without_secrets(text), quote=False), print_exception=False)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except StudioError as cause:
        raise error(str(cause)) from None


def named(form: Form, data: Mapping[Any, Any]) -> Form:
    return {name: data[component] for name, component in form.items() if component in data}


def on(
    triggers: list[Any],
    handler: Callable[[Form, gr.Request], Any],
    form: Form,
    outputs: Any,
    **options: Any,
) -> Any:
    """Bind a handler that takes its inputs by name."""

    def call(data: dict[Any, Any], request: gr.Request) -> Any:
        with explained():
            return handler(named(form, data), request)

    # gr.on does not take the end of another event as a trigger.
    bind = triggers[0] if len(triggers) == 1 else functools.partial(gr.on, triggers)
    return bind(call, set(form.values()), outputs, **PRIVATE | options)
