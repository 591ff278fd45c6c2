"""``generate --from PICTURE``: the picture's settings, with any flags laid over them."""

import functools
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from shardstudio.checkpoints.library import Library
from shardstudio.checkpoints.resolve import PARTS
from shardstudio.engine.intake.loras import MOST_LORAS
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.imaging.metadata.png_record import KEY, Record, read_record, read_settings
from shardstudio.pipelines import request_type
from shardstudio.pipelines.records import request_records
from shardstudio.pipelines.records.request_records import (
    found_parts,
    input_digests,
    parts_on_offer,
    rendering_of,
    request_of,
)
from shardstudio.pipelines.records.restoring import restore
from shardstudio.requests.batches.slots import fields_with, role_of, slots_in
from shardstudio.requests.batches.sweeps import as_typed, sweepable
from shardstudio.requests.options import Options
from shardstudio.requests.rendering import Rendering
from shardstudio.requests.tasks import NO_CONTROLNET, Request, Values, is_no_controlnet
from shardstudio.settings import Settings
from shardstudio.store import FOLDER
from shardstudio.store.history import OWNER
from shardstudio.store.inputs import Inputs, digest_of

Note = Callable[[str], None]
_NO_LORA = "none"
# By field, the ways on where another tool's picture cannot give it.
_REMEDIES = {
    "model": "Put its file under --models-dir, or choose a model with --model.",
    "prompts": "Give it with --prompt.",
    "negative_prompt": "Give it with --negative-prompt.",
    "loras": "Put the files under --models-dir, list those to use with --lora, or give --lora "
    f"{_NO_LORA}.",
    "controls": f"Give that with --image, or give --controlnet {NO_CONTROLNET}.",
}


def values_from(png: Path, command: str, given: Values, settings: Settings, note: Note) -> Values:
    task = request_type(command)
    if not png.is_file():
        raise BadInput(f"--from {png} is not a file. Check the path.")
    if record := _own_record(png):
        grid = request_records.sweep_of(record)
        request = grid.request if grid else request_of(record)
    else:
        request = _of_another_tool(png, command, given, settings, note)
    if request.kind != task.kind:
        raise BadInput(
            f"'{png.name}' {'was made by' if record else 'has settings for'} "
            f"`generate {request.kind}`. Use that command."
        )
    _check_files(png, record, request, given, settings)
    stored = _fields(request)
    if _has_another_model(given, request):
        stored["model_variant"] = None  # which told of the picture's own file, as its parts do
    elif "base" not in given:
        stored |= _parts_here(png, record, given, settings)
    if given.get("loras") == [_NO_LORA]:
        given = {**given, "loras": ()}
    values = _laid_over(task, stored, given)
    present, store = dict(slots_in(task, values)), Inputs(png.parent / FOLDER / "inputs")
    found = {}
    for slot, digest in input_digests(record, request).items():
        picture = present.get(slot)
        if isinstance(picture, Path) and digest and picture.is_file():
            if digest_of(picture) != digest:
                note(f"'{picture.name}' is not the file that '{png.name}' was made from.")
        elif picture is None and _is_still_used(slot, values, given):
            found[slot] = store.find(OWNER, digest)
            if found[slot] is None:
                flag = f"--{role_of(slot).replace(' ', '-')}"
                raise BadInput(
                    f"'{png.name}' was made from a file that it does not hold. Give it with {flag}."
                )
    return fields_with(values, found)


def _check_files(
    png: Path, record: Record, request: Request, given: Values, settings: Settings
) -> None:
    locate = functools.partial(Resolver(settings).reference, owner=True)
    typed = {*given, *(name for control in given.get("controls", ()) for name in control)}
    for name, kind in request_records.replaced_files(record, request, locate).items():
        field = "loras" if kind == "lora" else kind or "model"
        if field not in typed:
            raise BadInput(
                f"{name} is not the file of that name that '{png.name}' was made with. Give "
                f"either file with --{(kind or 'model').replace('_', '-')}."
            )


def _own_record(png: Path) -> Record:
    """Empty for another tool's picture."""
    return read_record(png) if KEY in read_settings(png) else {}


def _of_another_tool(
    path: Path, command: str, given: Values, settings: Settings, note: Note
) -> Request:
    resolver, task = Resolver(settings), request_type(command)
    find = functools.partial(resolver.library.named, owner=True)
    kind = resolver.kind_of(given["model"], task.kind, owner=True) if "model" in given else None
    restored = restore(path, find, MOST_LORAS, command, kind)
    # The page shows what is left out before Generate is pressed. Here it would be drawn at once.
    losses = [
        f"{cause} {_REMEDIES[name]}" for name, cause in restored.losses.items() if name not in given
    ]
    if losses and isinstance(restored.request, task):
        raise BadInput(f"'{path.name}' cannot be repeated as it is. {' '.join(losses)}")
    note(f"Restored from a picture of {restored.tool}.")
    for text in restored.notes:
        note(text)
    return restored.request


def _fields(holder: Options) -> dict[str, Any]:
    """With None for each of its pictures."""
    fields = dict(vars(holder))
    for name, option in holder.options().items():
        if option.is_picture:
            fields[name] = [None] * len(fields[name]) if option.is_list else None
        elif option.group:
            fields[name] = [_fields(item) for item in fields[name]]
    return fields


def _laid_over(task: type[Request], stored: Values, given: Values) -> dict[str, Any]:
    values = {**stored, **given}
    for name, option in task.options().items():
        if option.group and not option.shown.as_text and stored[name] and name in given:
            # As among flags, one that is given once holds for every item.
            count = max(len(stored[name]), len(given[name]))
            values[name] = [_item(stored[name], n) | _item(given[name], n) for n in range(count)]
        elif option.shown.parts and not option.shown.as_text and name in given:
            pairs = zip(stored[name], given[name], strict=True)
            values[name] = [before if now is None else now for before, now in pairs]
    return values


def _item(items: list[dict[str, Any]], index: int) -> dict[str, Any]:
    return items[min(index, len(items) - 1)]


def _is_still_used(slot: str, values: Values, given: Values) -> bool:
    """The flags may have left a control out, or listed fewer pictures."""
    name, *inside = slot.split(".")
    if len(inside) == 2:
        return not is_no_controlnet(values[name][int(inside[0])].get("controlnet"))
    return name not in given


def sweeps_from(png: Path, given: Values) -> list[str]:
    """A grid's sweeps, but for those whose setting a flag gives."""
    if (grid := request_records.sweep_of(_own_record(png))) is None:
        return []

    def is_given(path: str) -> bool:
        name, *inside = path.split(".")
        if name == "controls":
            return any(inside[-1] in control for control in given.get(name, ())[:1])
        return name in given

    targets = sweepable(type(grid.request))
    return [
        as_typed(sweep.name, sweep.values)
        for sweep in grid.sweeps
        if not is_given(targets[sweep.name].path)
    ]


def rendering_from(png: Path, settings: Settings) -> Rendering:
    """A flag or a variable wins over the picture, and the picture over the config file."""
    recorded, typed = rendering_of(_own_record(png)), settings.given - settings.from_file
    return Rendering(**{n: value for n, value in recorded.given.items() if n not in typed})


def _has_another_model(given: Values, request: Request) -> bool:
    """A PNG holds no path, so --model may well name the picture's own file again."""
    return "model" in given and PurePath(given["model"]).name != PurePath(request.model or "").name


def _parts_here(png: Path, record: Record, given: Values, settings: Settings) -> dict[str, str]:
    """The folders may by now hold others, which a search would prefer."""
    parts = {part: name for part, name in found_parts(record).items() if part not in given}
    here = parts_on_offer(parts, Library(settings), owner=True) if parts else {}
    for part, name in parts.items():
        if part not in here:
            raise BadInput(
                f"'{png.name}' was made with the {PARTS[part]} {name!r}, which is not under "
                f"--models-dir. Put it there, name a file with --{part.replace('_', '-')}, or take "
                "that of a --base."
            )
    return here
