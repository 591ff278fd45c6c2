"""The Batch fold of a tab: a count, a list of prompts, many input files, and sweeps."""

import functools
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from app.batches.sources import Many, masks_among
from app.batches.sweeps import MOST_SWEEPS, sweepable, title_of
from app.engine.wording import counted
from app.errors import BadInput
from app.prompt_lists import read_prompts
from app.requests import Request
from components.fields import Fields
from components.studio import PRIVATE, Form, explained, on

_SWEEPS = [(f"sweep_{index}", f"sweep_{index}_values") for index in range(MOST_SWEEPS)]
NO_BATCH: Form = {"files": (), "masks": ()} | {key: "" for keys in _SWEEPS for key in keys}


def lay_out(
    task: type[Request], form: Form, fields: Fields, most: int, uses: Mapping[str, str]
) -> None:
    """``uses`` names the picture boxes that many files may stand in for, by their form's key."""
    with gr.Accordion("Batch", open=False):
        fields.slider("count", "Count", most=most)
        form["prompt_list"] = gr.Checkbox(label="Each line of the prompt is its own prompt")
        upload = gr.UploadButton("Open a list of prompts", size="sm", elem_classes="prompt-file")
        notice = gr.HTML(elem_id=f"{task.kind}-list-notice")
        _files(task, form, "files", "pictures")
        if "mask" in task.options():
            _files(task, form, "masks", "masks")
        choices = [(title, key) for key, title in uses.items()]
        form["files_use"] = gr.Radio(
            choices, value=choices[0][1], label="Use each file as", visible=len(uses) > 1
        )
        settings = [("None", ""), *((_capital(title_of(name)), name) for name in sweepable(task))]
        for (name, values), side in zip(_SWEEPS, ("across", "down"), strict=True):
            with gr.Row():
                form[name] = gr.Dropdown(settings, value="", label=f"Sweep {side}", min_width=130)
                form[values] = gr.Textbox(
                    label=f"Values {side}", placeholder="10, 20, 30", min_width=130
                )
            script = '(name, values) => name ? values : ""'
            form[name].change(None, [form[name], form[values]], form[values], js=script)
    upload.upload(_opened, upload, [form["prompt"], form["prompt_list"], notice], **PRIVATE)


def announce(form: Form, filled: Any, notice: Any, clear: Any) -> None:
    """Beside Generate, since a batch would otherwise stay on unseen in its closed fold."""
    watched = {key: form[key] for key in NO_BATCH if key in form}

    def show(values: Form, request: gr.Request) -> tuple[Any, Any]:
        text = escape(_summary(values))
        shown = gr.update(value=f'<p class="notice">{text}</p>', visible=bool(text))
        return shown, gr.update(visible=bool(text))

    changes = [filled.change, *(widget.change for widget in watched.values())]
    on(changes, show, watched, [notice, clear], trigger_mode="always_last")
    blank = [NO_BATCH[key] for key in watched]
    cleared = clear.click(lambda: blank, None, list(watched.values()), **PRIVATE)
    on([cleared.then], show, watched, [notice, clear])


def with_files(values: Form) -> Form:
    """The files take the place of one picture box."""
    return values | {values["files_use"]: Many(values["files"])} if values["files"] else values


def sweeps_of(values: Form) -> list[str]:
    for name, listed in _SWEEPS:
        if (values[listed] or "").strip() and not values[name]:
            raise BadInput("A sweep has values but no setting. Choose one under Batch.")
    return [f"{values[name]}={values[listed] or ''}" for name, listed in _SWEEPS if values[name]]


def _files(task: type[Request], form: Form, key: str, what: str) -> None:
    def add(paths: list[str] | None, before: tuple[Path, ...]) -> tuple[Path, ...]:
        added = list(map(Path, paths or ()))
        # Two pictures may share a name, but a second mask of one name is a correction.
        masks = before if key == "masks" else masks_among(before)
        names = {file.name for file in added}
        replaced = {file for file in masks if file.name in names} - set(added)
        if replaced:
            gr.Info(f"Replaced {counted(len(replaced), 'mask')} of the same name.")
        return tuple(dict.fromkeys([*(file for file in before if file not in replaced), *added]))

    form[key] = gr.State(())
    make = functools.partial(gr.UploadButton, size="sm", min_width=130)
    with gr.Row(elem_id=f"{task.kind}-{key}"):
        several = make(f"Add {what}", file_count="multiple")
        folder = make(f"Add a folder of {what}", file_count="directory")
    for upload in (several, folder):
        upload.upload(add, [upload, form[key]], form[key], trigger_mode="multiple", **PRIVATE)


def _summary(values: Form) -> str:
    parts = []
    if values["files"]:
        parts.append(f"{counted(len(values['files']), 'file')} in place of one picture")
    if values.get("masks"):
        parts.append(f"{counted(len(values['masks']), 'mask')}, matched by name")
    parts += [f"a sweep of {title_of(values[name])}" for name, _ in _SWEEPS if values[name]]
    return f"Generate runs a batch: {'; '.join(parts)}." if parts else ""


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _opened(path: str) -> tuple[str, bool, str]:
    notices: list[str] = []
    with explained():
        prompts = read_prompts(Path(path), notices.append)
    shown = "".join(f'<p class="notice">{escape(text)}</p>' for text in notices)
    return "\n".join(prompts), True, shown
