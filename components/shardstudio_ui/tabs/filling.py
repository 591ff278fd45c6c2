"""Fills a tab from elsewhere: with a picture that is sent to it, or with a PNG's settings."""

import functools
import uuid
from collections.abc import Mapping
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from shardstudio.engine.intake.loras import MOST_LORAS
from shardstudio.errors import StudioError
from shardstudio.imaging.metadata.png_record import Record, read_record
from shardstudio.pipelines.records import request_records, restoring
from shardstudio.requests.tasks import Request
from shardstudio_ui.queue_view import Updates
from shardstudio_ui.studio import (
    PRIVATE,
    Form,
    Studio,
    error,
    explained,
    is_owner,
    named,
    visitor_of,
)
from shardstudio_ui.tabs.form import batch_fold
from shardstudio_ui.tabs.form.generate_bar import rendering_value
from shardstudio_ui.tabs.task_tab import TaskTab
from shardstudio_ui.widgets import holds_generate
from shardstudio_ui.widgets.actions import action_of


class Filler:
    def __init__(self, studio: Studio, tabs: Mapping[str, TaskTab], switch: Any, task: Any) -> None:
        """``switch`` is the gr.Tabs, and ``task`` the state that names the tab in use."""
        self._studio, self._tabs = studio, tabs
        self.switches = [switch, task]
        self._inputs = [widget for tab in tabs.values() for widget in tab.inputs.values()]
        self._batches = [w for tab in tabs.values() for w in batch_fold.files_of(tab.form).values()]
        taken = (tab.form[key] for tab in tabs.values() for key in tab.taken)
        self._sent_to = [*self.switches, *self._inputs, *self._batches, *taken]

    def switch_to(self, task: str) -> Updates:
        return dict(zip(self.switches, (gr.Tabs(selected=task), task), strict=True))

    def send_from(self, viewer: Any) -> None:
        def send(data: dict[Any, Any], event: gr.EventData, request: gr.Request) -> Updates:
            task, name = action_of(event)
            with explained():
                path = self._studio.engine.store.history.path(visitor_of(request), name)
            return self._sent(path, task, data, request)

        sent = viewer.click(send, set(self._batches), self._sent_to, **PRIVATE)
        holds_generate(sent, shows_canvas=True)

    def send_on(self, button: Any, chosen: Any, task: str) -> None:
        def send(data: dict[Any, Any], request: gr.Request) -> Updates:
            return self._sent(data[chosen], task, data, request)

        sent = button.click(send, {chosen, *self._batches}, self._sent_to, **PRIVATE)
        holds_generate(sent, shows_canvas=True)

    def restore_on(self, trigger: Any, source: Any, notice: Any) -> None:
        def restore(data: dict[Any, Any], caller: gr.Request) -> Updates:
            if data[source] is None:
                raise error("Choose a picture first.")
            with explained():
                restored, updates = self._restored(Path(data[source]), data, caller)
            shown = gr.update(
                value=_restored_html(restored), visible=bool(restored.tool or restored.notes)
            )
            return updates | {notice: shown}

        widgets = [widget for tab in self._tabs.values() for widget in tab.form.values()]
        outputs = [*self.switches, *widgets, notice]
        restored = trigger(restore, {source, *self._inputs}, outputs, **PRIVATE)
        holds_generate(restored, shows_canvas=True)

    def _sent(
        self, path: Path | None, task: str, data: dict[Any, Any], request: gr.Request
    ) -> Updates:
        if path is None or (tab := self._tabs.get(task)) is None:
            raise error("Choose a picture first.")
        with explained():
            values = tab.take(path, visitor_of(request))
            values |= batch_fold.set_aside(named(tab.form, data), next(iter(tab.batch_uses)))
        return tab.updates(values) | self.switch_to(task)

    def _restored(
        self, path: Path, data: dict[Any, Any], caller: gr.Request
    ) -> tuple[restoring.Restored, Updates]:
        engine, visitor = self._studio.engine, visitor_of(caller)
        find = functools.partial(engine.resolver.library.named, owner=is_owner(caller))
        restored = restoring.restore(path, find, MOST_LORAS)
        request = restored.request
        if (tab := self._tabs.get(request.kind)) is None:
            raise error(f"The page has no tab for {request.kind}. Use the command line for it.")
        request = self._advised(request, is_owner(caller)) if restored.tool else request
        record = {} if restored.tool else read_record(path)
        digests = {} if restored.tool else request_records.input_digests(record, request)
        find_input = functools.partial(engine.store.inputs.find, visitor)
        inputs = {slot: find_input(digest) for slot, digest in digests.items() if digest}
        sweep = request_records.sweep_of(record)
        request = sweep.request if sweep else request
        values = tab.restore(request, inputs, visitor, named(tab.inputs, data))
        values |= batch_fold.shown(sweep) if sweep else {}
        values |= self._servers_settings(record, request, is_owner(caller))
        locate = functools.partial(engine.resolver.reference, owner=is_owner(caller))
        replaced = request_records.replaced_files(record, request, locate)
        notes = (f"{name} is not the file of that name that made it." for name in replaced)
        restored = replace(restored, notes=(*restored.notes, *notes))
        gr.Info(_restored_text(record, sum(map(bool, inputs.values())), len(digests)))
        return restored, tab.updates(values) | self.switch_to(tab.kind)

    def _advised(self, request: Request, owner: bool) -> Request:
        """What the picture does not tell is its model's, and not that of the tab's first model."""
        told = {name: getattr(request, name) for name in ("model", "steps", "guidance")}
        try:
            advised = self._studio.engine.recommended(request.kind, told, owner).request
        except StudioError:  # the forecast says what is wrong with the model
            return request
        return replace(request, steps=advised.steps, guidance=advised.guidance)

    def _servers_settings(self, record: Record, request: Request, owner: bool) -> Form:
        """The values for what the picture got from its server, and not from its request."""
        engine, models = self._studio.engine, {"model": request.model, "base": request.base}
        rendering = engine.unusual(
            request_records.rendering_of(record), request.kind, models, owner
        )
        # Also a part that is not here: Generate then names it, and takes no other in its place.
        return rendering_value(rendering) | request_records.found_parts(record)


def _restored_text(record: Record, stored: int, used: int) -> str:
    start, end = "Settings restored", ""
    if record.get("sweep"):
        start = "Settings and sweep restored"
    elif record.get("grid"):
        start = "Only the settings of the grid's first picture are restored"
        end = " This older grid does not record its sweep, so set that under Batch."
    if stored < used:
        return f"{start}. Its input pictures are not all stored here, so add them again.{end}"
    return f"{start}, with its input pictures.{end}" if used else f"{start}.{end}"


def _restored_html(restored: restoring.Restored) -> str:
    items = "".join(f"<li>{escape(note)}</li>" for note in restored.notes)
    heading = f"<b>Restored from a picture of {restored.tool or 'Shard Studio'}.</b>"
    close = '<button type="button" class="dismiss" aria-label="Close">&times;</button>'
    # It differs each time, so that the same PNG shows it again after it was closed.
    return f'<div class="notice" id="n{uuid.uuid4().hex}">{close}{heading}<ul>{items}</ul></div>'
