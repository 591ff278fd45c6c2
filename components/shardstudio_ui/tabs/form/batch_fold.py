"""The Batch fold of a tab: a count, a list of prompts, many input files, and sweeps."""

import functools
import json
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from shardstudio.engine.wording import counted
from shardstudio.errors import BadInput
from shardstudio.requests.batches import Batch
from shardstudio.requests.batches.sources import masks_among
from shardstudio.requests.batches.sweeps import MOST_SWEEPS, sweepable, title_of
from shardstudio.requests.prompts.prompt_lists import read_prompts
from shardstudio.requests.tasks import Request
from shardstudio_ui.stored_pictures import StoredFile
from shardstudio_ui.studio import PRIVATE, Form, Studio, error, explained, on, visitor_of
from shardstudio_ui.widgets import fold, holds_generate, in_browser, script, widget
from shardstudio_ui.widgets.fields import Fields
from shardstudio_ui.widgets.pictures import parsed

_MOST_FILES = 5000  # their names travel with the form
_SWEEPS = [(f"sweep_{index}", f"sweep_{index}_values") for index in range(MOST_SWEEPS)]
NO_BATCH: Form = {
    **{"count": 1, "prompt_list": False, "files": "[]", "masks": "[]"},
    **{key: "" for keys in _SWEEPS for key in keys},
}


class _Listed(StoredFile):
    aside: bool = False  # a single picture has taken the batch's place


def lay_out(
    studio: Studio, task: type[Request], form: Form, fields: Fields, uses: Mapping[str, str]
) -> None:
    """``uses`` names the picture boxes that many files may stand in for, by their form's key."""
    most, _ = studio.settings.count_limit(owner=not studio.settings.shared)
    with fold("Batch"):
        fields.slider("count", "Count", most=most)
        form["prompt_list"] = gr.Checkbox(label="Each line of the prompt is its own prompt")
        upload = gr.UploadButton("Open a list of prompts", size="sm", elem_classes="prompt-file")
        notice = gr.HTML(elem_id=f"{task.kind}-list-notice")
        _files(studio, task, form, "files", "pictures")
        if "mask" in task.options():
            _files(studio, task, form, "masks", "masks")
        choices = [(title, key) for key, title in uses.items()]
        form["files_use"] = gr.Radio(
            choices, value=choices[0][1], label="Use each file as", visible=len(uses) > 1
        )
        for key in uses.keys() & form.keys():
            set_aside_on(form[key].upload, form, key)
        settings = [("None", ""), *((_capital(title_of(name)), name) for name in sweepable(task))]
        for (name, values), side in zip(_SWEEPS, ("across", "down"), strict=True):
            with gr.Row():
                form[name] = gr.Dropdown(settings, value="", label=f"Sweep {side}", min_width=120)
                form[values] = gr.Textbox(
                    label=f"Values {side}", placeholder="10, 20, 30", min_width=120
                )
            cleared = '(name) => name ? { __type__: "update" } : ""'
            in_browser([form[name].change], cleared, form[name], form[values])

    def read_list(path: str, request: gr.Request) -> tuple[str, bool, str]:
        notices: list[str] = []
        try:
            with explained():
                prompts = read_prompts(Path(path), notices.append)
        finally:  # no Delete would find these prompts
            studio.files.withdraw(visitor_of(request), Path(path))
        html = "".join(f'<p class="notice">{escape(text)}</p>' for text in notices)
        return "\n".join(prompts), True, html

    outputs = [form["prompt"], form["prompt_list"], notice]
    holds_generate(upload.upload(read_list, upload, outputs, **PRIVATE))


def announce(form: Form, notice: Any, clear: Any) -> None:
    """Beside Generate, since a batch would otherwise stay on unseen in its closed fold."""
    watched = {key: form[key] for key in NO_BATCH if key in form}

    def show(values: Form, request: gr.Request) -> str:
        return f'<p class="notice">{escape(text)}</p>' if (text := _summary(values)) else ""

    changes = [each.change for each in watched.values()]
    on(changes, show, watched, notice, trigger_mode="always_last")
    blank = json.dumps([NO_BATCH[key] for key in watched])
    in_browser([clear.click], f"() => {blank}", None, list(watched.values()))


def files_in(values: Form, key: str) -> list[StoredFile]:
    """Those that a job would get."""
    return [file for file in _listed(values, key) if not file.aside]


def files_of(form: Form) -> Form:
    """The part of a form that ``set_aside`` reads and changes."""
    return {key: form[key] for key in ("files", "masks", "files_use") if key in form}


def set_aside(values: Form, box: str) -> Form:
    """The values that keep a batch's files from taking the place of a picture that was sent."""
    if values["files_use"] != box:
        return {}
    keys = [key for key in ("files", "masks") if files_in(values, key)]
    if keys:
        gr.Info("The batch's files are set aside for this picture. Batch has them, to use again.")
    aside = {"aside": True}
    return {key: _value([f.model_copy(update=aside) for f in _listed(values, key)]) for key in keys}


def set_aside_on(upload: Any, form: Form, box: str) -> None:
    """Likewise for a picture that is opened, dropped or pasted."""
    aside = script("batch-files", "setAside", box)
    for listed in (form[key] for key in ("files", "masks") if key in form):
        in_browser([upload], aside, [form["files_use"], listed], listed)


def shown(batch: Batch) -> Form:
    """The values that show its prompts, its count and its sweeps."""
    prompts = batch.request.prompts
    values: Form = {"prompt": "\n".join(prompts), "prompt_list": len(prompts) > 1}
    for (name, listed), sweep in zip(_SWEEPS, batch.sweeps, strict=False):
        values |= {name: sweep.name, listed: ", ".join(map(str, sweep.values))}
    return values | {"count": batch.request.count}


def _listed(values: Form, key: str) -> list[_Listed]:
    return parsed(list[_Listed], values.get(key, "[]"), "A file of the batch")


def _value(files: Sequence[StoredFile]) -> str:
    return json.dumps([file.model_dump(exclude_defaults=True) for file in files])


def sweeps_of(values: Form) -> list[str]:
    for name, listed in _SWEEPS:
        if (values[listed] or "").strip() and not values[name]:
            raise BadInput("A sweep has values but no setting. Choose one under Batch.")
    return [f"{values[name]}={values[listed] or ''}" for name, listed in _SWEEPS if values[name]]


def _files(studio: Studio, task: type[Request], form: Form, key: str, what: str) -> None:
    def add(paths: list[str] | None, value: str, request: gr.Request) -> str:
        with explained():
            before = _listed({key: value}, key)
            if len(before) + len(paths or ()) > _MOST_FILES:
                raise error(f"A batch takes {_MOST_FILES:,} files at most. Add fewer.")
            added = [studio.pictures.add_file(visitor_of(request), Path(p)) for p in paths or ()]
        return _value(_joined(before, added, all_are_masks=key == "masks"))

    make = functools.partial(gr.UploadButton, size="sm", min_width=110)
    with gr.Row(elem_id=f"{task.kind}-{key}"):
        several = make(f"Add {what}", file_count="multiple")
        folder = make(f"Add a folder of {what}", file_count="directory")
    form[key] = widget("batch-files", f"{task.kind}-{key}-list", [], what=what)
    for upload in (several, folder):
        inputs = [upload, form[key]]
        holds_generate(upload.upload(add, inputs, form[key], trigger_mode="always_last", **PRIVATE))


def _joined(
    before: Sequence[StoredFile], added: Sequence[StoredFile], all_are_masks: bool
) -> list[StoredFile]:
    """Two pictures may share a name, but a second mask of one name is a correction."""
    old, new = ({(file.digest, file.name): file for file in files} for files in (before, added))
    names = [Path(file.name) for file in before]
    masks = {path.name for path in (names if all_are_masks else masks_among(names))}
    corrected = masks & {file.name for file in added}
    replaced = {key for key, file in old.items() if file.name in corrected and key not in new}
    if replaced:
        gr.Info(f"Replaced {counted(len(replaced), 'mask')} of the same name.")
    return [file for key, file in (old | new).items() if key not in replaced]


def _summary(values: Form) -> str:
    parts = []
    if files := files_in(values, "files"):
        parts.append(f"{counted(len(files), 'file')} in place of one picture")
    if masks := files_in(values, "masks"):
        parts.append(f"{counted(len(masks), 'mask')}, matched by name")
    if values["prompt_list"]:
        parts.append("a prompt for each line")
    if isinstance(count := values["count"], int) and count > 1:
        parts.append(f"{count:,} pictures for each prompt")
    parts += [f"a sweep of {title_of(values[name])}" for name, _ in _SWEEPS if values[name]]
    return f"Generate runs a batch: {'; '.join(parts)}." if parts else ""


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
