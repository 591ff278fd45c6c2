"""The History tab: a visitor's own pictures, newest first."""

import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from shardstudio.engine.wording import counted
from shardstudio.errors import BadInput
from shardstudio.imaging.metadata.parameters import parameters_text
from shardstudio.imaging.metadata.png_record import read_record, read_settings
from shardstudio.store.erasing import Eraser
from shardstudio.store.history import Key, Listed, Page, Query
from shardstudio_ui.server.routes import address
from shardstudio_ui.studio import PRIVATE, Studio, explained, named, visitor_of
from shardstudio_ui.tabs.task_tab import TaskTab
from shardstudio_ui.widgets import hidden, in_browser, live, script
from shardstudio_ui.widgets.actions import action_list, action_of, button, say_what_stays
from shardstudio_ui.widgets.live import Live, Part, Poll
from shardstudio_ui.widgets.results import SENDS

PAGE = 24
_FIRST_LOOK_SECONDS = 0.5  # a small folder has been read by then
_ALL_MODELS = "All models", ""
_DIGEST = "[0-9a-f]{32}"
# In the browser, so that the server hears only of another picture, and not of each stroke.
_LIST_INPUTS = f"""async (listed, canvas, ...boxes) => {{
    await new Promise((done) => setTimeout(done)); // for the canvas to put its last picture aside
    const canRedo = await ({script("canvas", "canRedo")})();
    const forRedo = canRedo ? JSON.parse(listed).canvas : [];
    let forUndo = "";
    try {{ forUndo = sessionStorage.getItem("shardstudio.earlier-paintings"); }} catch {{}}
    const digests = (...texts) => [...new Set(texts.join().match(/{_DIGEST}/g))].sort();
    return JSON.stringify({{ canvas: digests(canvas, forUndo, forRedo), boxes: digests(boxes) }});
}}"""


@dataclass
class _Place:
    """Where one open page is. Handlers change it in place."""

    query: Query = field(default_factory=Query)
    start: Key | None = None  # None follows the newest
    next_start: Key | None = None
    chosen: str | None = None
    models: list[str] = field(default_factory=list)


class HistoryTab:
    def __init__(
        self, studio: Studio, tab: Any, task_titles: Mapping[str, str], feed: Live, in_forms: Any
    ) -> None:
        self._history, self._eraser = studio.engine.store.history, studio.engine.store.eraser
        self._in_forms = in_forms
        self._place, self.chosen = gr.State(_Place()), gr.State(None)
        tasks = [("All tasks", ""), *((title, task) for task, title in task_titles.items())]
        with gr.Row(elem_id="history-filters"):
            self.filters = {
                "text": gr.Textbox(label="Search", placeholder="Words of a prompt", scale=3),
                "task": gr.Dropdown(tasks, value="", label="Task", filterable=False, scale=2),
                "model": gr.Dropdown(
                    [_ALL_MODELS], value="", label="Made with", allow_custom_value=True, scale=2
                ),
                "starred": gr.Checkbox(label="Starred only", scale=1, min_width=130),
            }
        self._list, self._details = action_list("history"), action_list("history-details")
        self._changed, self._acted = hidden(), gr.State(0.0)
        with gr.Row(
            visible=False, elem_id="history-actions", elem_classes="sends"
        ) as self._actions:
            self.restore = gr.Button("Restore its settings", size="sm", variant="primary")
            self.sends = {
                task: gr.Button(label, size="sm", min_width=100, elem_id=f"history-to-{task}")
                for task, label in SENDS.items()
            }
        self._wire(tab)
        feed.add(self._parts)

    def _parts(self, poll: Poll) -> list[Part]:
        if not poll.shows_history:
            return []
        history = self._history
        history.follow(poll.visitor)
        return [live.signal(self._changed, (history.version, history.has_been_read(poll.visitor)))]

    def _wire(self, tab: Any) -> None:
        def look(data: dict[Any, Any], request: gr.Request) -> Any:
            self._history.follow(visitor_of(request)).wait(_FIRST_LOOK_SECONDS)
            return self._shown(data, visitor_of(request))

        def act(data: dict[Any, Any], event: gr.EventData, request: gr.Request) -> Any:
            with explained():
                # A restart or a broken connection makes the server forget what a page has.
                _report_inputs(self._eraser, data[self._in_forms], request)
                self._act(data, *action_of(event), visitor_of(request))
            return self._shown(data, visitor_of(request)) | {self._acted: time.monotonic()}

        inputs = {self._place, *self.filters.values()}
        outputs = [self._list, self._details, self._actions, self.chosen, self.restore]
        outputs.append(self.filters["model"])
        changes = [tab.select, *(widget.change for widget in self.filters.values())]
        # It is drawn once more after an action, whose answer an older one may have overtaken.
        changes += [self._changed.change, self._acted.change]
        gr.on(changes, look, inputs, outputs, trigger_mode="always_last", **PRIVATE)
        clicks = [self._list.click, self._details.click]
        acted = gr.on(
            clicks,
            act,
            {*inputs, self._in_forms},
            [*outputs, self._acted],
            trigger_mode="multiple",
            **PRIVATE,
        )
        live.refresh_after(acted)

    def _act(self, data: dict[Any, Any], action: str, name: str, visitor: str) -> None:
        history, place = self._history, data[self._place]
        if action == "older":
            place.start = place.next_start or place.start
        elif action == "newer" and place.start:
            place.start = history.newer_start(visitor, place.query, place.start, PAGE)
        elif action == "newest":
            place.start = None
        elif action == "choose":
            place.chosen = name
        elif action in ("star", "unstar"):
            history.star(visitor, name, action == "star")
        elif action == "delete":
            say_what_stays("Deleted.", self._eraser.delete(visitor, name))

    def _shown(self, data: dict[Any, Any], visitor: str) -> Any:
        history, place, values = self._history, data[self._place], named(self.filters, data)
        text, task, model = (str(values[name] or "") for name in ("text", "task", "model"))
        query = Query(text, task, model, bool(values["starred"]))
        is_read = history.has_been_read(visitor)
        if query != place.query:
            place.query, place.start = query, None
        with explained():
            page, models = self._page(place, visitor), history.models(visitor)
            chosen = history.find(visitor, place.chosen) if place.chosen else None
        path = history.folder(visitor) / chosen.name if chosen else None
        updates = {
            self._list: _list_html(page, place, is_read),
            self._details: _details_html(chosen, path) if chosen and path else "",
            self._actions: gr.update(visible=bool(chosen)),
            self.restore: gr.update(interactive=bool(path and _has_settings(path))),
            self.chosen: path,
        }
        if models != place.models:
            choices = [_ALL_MODELS, *((name, name) for name in models)]
            updates[self.filters["model"]] = gr.update(choices=choices)
        place.models = models
        return updates

    def _page(self, place: _Place, visitor: str) -> Page:
        page = self._history.page(visitor, place.query, place.start, PAGE + 1)
        if place.start and not page.pictures:  # they were deleted
            place.start = self._history.newer_start(visitor, place.query, place.start, PAGE)
            return self._page(place, visitor)
        place.next_start = page.pictures[PAGE].key if len(page.pictures) > PAGE else None
        return page._replace(pictures=page.pictures[:PAGE])


def _list_html(page: Page, place: _Place, is_read: bool) -> str:
    text = counted(page.total, "picture")
    if len(page.pictures) < page.total:
        text = f"{page.newer + 1:,} to {page.newer + len(page.pictures):,} of {text}"
    if not page.total:
        text = "Your pictures will appear here." if place.query == Query() else "Nothing matches."
    if not is_read:
        text = f"Reading the folder: {counted(page.total, 'picture')} so far."
    turns = ("newest", page.newer), ("newer", page.newer), ("older", place.next_start)
    buttons = "".join(button(turn, "", turn.title(), disabled=not more) for turn, more in turns)
    cells = "".join(_cell(picture, picture.name == place.chosen) for picture in page.pictures)
    return (
        f'<div class="pager"><span class="total">{text}</span>{buttons}</div>'
        f'<div class="pictures">{cells}</div>'
    )


def _cell(picture: Listed, is_chosen: bool) -> str:
    source = address("thumbnail", picture.name, picture.modified)
    content = (
        f'<img alt="{escape(picture.prompt)}" loading="lazy" src="{source}">'
        f"<span>{_date(picture.made)}</span>"
    )
    look = {
        "class_": "thumbnail-item",
        "aria_pressed": str(is_chosen).lower(),
        "data_reveals": "history-actions",
    }
    choose = button("choose", picture.name, content, title=picture.prompt or picture.name, **look)
    return f'<div class="cell">{choose}{_star(picture, "★")}</div>'


def _star(picture: Listed, content: str = "") -> str:
    action, label = ("unstar", "Remove the star") if picture.starred else ("star", "Star")
    return button(action, picture.name, content or label, class_=action, aria_label=label)


def _details_html(picture: Listed, path: Path) -> str:
    try:
        text = parameters_text(read_record(path))
    except (BadInput, KeyError, TypeError, IndexError, AttributeError):
        whose = "another tool's" if _has_settings(path) else "no"
        text = f"This picture holds {whose} settings."
    source, name = address("picture", picture.name, picture.modified), escape(picture.name)
    question = f"Delete {picture.name} for good?"
    return (
        f'<div class="chosen result"><a href="{source}" target="_blank"><img alt="The chosen '
        f'picture" src="{source}"></a><div><p><b>{name}</b><br>{_date(picture.made)}</p>'
        f'<pre class="settings">{escape(text)}</pre><div class="pager">{_star(picture)}'
        f'<a href="{source}" download="{name}">Download</a>'
        f'<button type="button" data-download="{name}">Download as…</button>'
        f"{button('delete', picture.name, 'Delete', data_question=question)}</div></div></div>"
    )


def _has_settings(path: Path) -> bool:
    try:
        return bool(read_settings(path))
    except BadInput:
        return False


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def follow_form_inputs(studio: Studio, blocks: Any, tabs: Collection[TaskTab]) -> Any:
    """A hidden value: the stored inputs that a page has in its forms or for Undo.

    Delete spares those.
    """
    eraser = studio.engine.store.eraser

    def changed(value: Any, request: gr.Request) -> None:
        with explained():
            _report_inputs(eraser, value, request)

    def closed(request: gr.Request) -> None:
        eraser.page_closed(request.session_hash)

    (canvas,) = (tab.form["canvas"] for tab in tabs if "canvas" in tab.form)
    boxes = [
        tab.form[key]
        for tab in tabs
        for key in (*tab.inputs, "files", "masks")
        if key in tab.form and key != "canvas"
    ]
    listed = hidden({})
    changes = [blocks.load, canvas.change, *(box.change for box in boxes)]
    in_browser(changes, _LIST_INPUTS, [listed, canvas, *boxes], listed)
    listed.change(changed, listed, trigger_mode="always_last", **PRIVATE)
    blocks.unload(closed)
    return listed


def _report_inputs(eraser: Eraser, value: Any, request: gr.Request) -> None:
    digests = set(re.findall(_DIGEST, str(value)))
    eraser.page_has(visitor_of(request), request.session_hash, digests)
