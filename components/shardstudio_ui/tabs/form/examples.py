"""The Try buttons. An example fills the form only where that loses nothing of the user's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gradio as gr

from shardstudio.requests.batches import Batch
from shardstudio.settings import ASSETS
from shardstudio_ui.queue_view import QueueView
from shardstudio_ui.studio import Form, on, visitor_of
from shardstudio_ui.tabs.form.batch_fold import NO_BATCH
from shardstudio_ui.widgets.pictures import parsed

if TYPE_CHECKING:
    from shardstudio_ui.tabs.task_tab import TaskTab


def file(name: str) -> Path:
    return ASSETS / "examples" / f"{name}.png"


def run_on(
    buttons: Sequence[Any], examples: Mapping[str, str | None], tab: "TaskTab", queue: QueueView
) -> None:
    """``examples`` has the name of each prompt's picture."""

    def holds_own_work(values: Form, visitor: str) -> bool:
        if (values["prompt"] or "").strip() not in ("", *examples):
            return True
        held = _decoded({key: values[key] for key in tab.inputs})
        return all(held != _decoded(tab.example(n, visitor)) for n in {None, *examples.values()})

    def bind(button: Any, prompt: str, name: str | None) -> None:
        def batch(values: Form, visitor: str) -> Batch:
            example = tab.example(name, visitor) | {"prompt": prompt}
            return tab.batch(values | NO_BATCH | example, visitor)

        def fill(values: Form, request: gr.Request) -> Any:
            if holds_own_work(values, visitor_of(request)):
                gr.Info("The example has its own prompt and picture. Yours stay in the form.")
                return gr.skip()
            return tab.updates(tab.example(name, visitor_of(request)) | {"prompt": prompt})

        queue.start_on(button.click, tab.kind, tab.form, batch)
        inputs = tab.inputs | {"prompt": tab.form["prompt"]}
        on([button.click], fill, inputs, list(inputs.values()))

    for button, (prompt, name) in zip(buttons, examples.items(), strict=True):
        bind(button, prompt, name)


def _decoded(inputs: Form) -> Form:
    """The browser and the server space their JSON differently."""
    return {key: parsed(Any, value, "A picture") for key, value in inputs.items()}
