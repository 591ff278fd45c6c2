"""A request as a PNG records it, with its sweep and its files, and back. See docs/formats.md."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from PIL import Image

from shardstudio.checkpoints.hub.sources import fingerprint_of, local_path
from shardstudio.checkpoints.library import Library
from shardstudio.checkpoints.resolve import PARTS
from shardstudio.errors import BadInput, StudioError
from shardstudio.imaging.metadata.png_record import Record
from shardstudio.pipelines import request_type
from shardstudio.requests.batches import Batch, Sweep
from shardstudio.requests.batches.slots import pictures_of
from shardstudio.requests.batches.sweeps import MOST_SWEEPS, as_typed
from shardstudio.requests.options import Options
from shardstudio.requests.prompts.prompt_tags import split_tags
from shardstudio.requests.rendering import Rendering
from shardstudio.requests.tasks import Lora, Request

_OF_THE_JOB = ("prompts", "count")  # a picture has one prompt, and no count
_UNRECORDED = {"emphasis": False}  # a picture without the key was drawn without it
_BLANK = Image.new("RGB", (1, 1))
_FINGERPRINT_DIGITS = 16


def record_of(
    request: Request,
    prompt: str,
    seed: int,
    size: tuple[int, int],
    public_name: Callable[[str], str],
) -> Record:
    """For one picture of a completed request. ``size`` is that at which the model worked."""
    record = {"pipeline": request.kind, "prompt": prompt, **_stored(request, public_name)}
    record["loras"] = [
        {"name": lora["source"], "weight": lora["weight"]} for lora in record["loras"]
    ]
    return record | {"seed": seed, "size": size, "auto_size": request.size is None}


def _stored(holder: Options, public_name: Callable[[str], str]) -> Record:
    record: Record = {}
    for name, option in holder.options().items():
        value = getattr(holder, name)
        if option.group:
            record[name] = [_stored(item, public_name) for item in value]
        elif option.is_picture and option.is_list:
            record[f"{name}_count"] = len(value)
        elif not (option.is_picture or name in _OF_THE_JOB):
            record[name] = public_name(value) if option.model and value else value
    return record


def request_of(record: Record) -> Request:
    """Its pictures are blank, as a PNG does not hold them. A missing key takes its default."""
    task = request_type(record.get("pipeline"))
    try:
        loras = [
            {"source": lora["name"], "weight": lora["weight"]} for lora in record.get("loras", ())
        ]
        values = _known(task, _UNRECORDED | record | {"loras": loras})
        values["prompts"] = [record.get("prompt", "")]
        if record.get("auto_size"):
            values["size"] = None
        return task(**task.with_examples(values, lambda _: _BLANK))
    except (KeyError, TypeError, AttributeError):
        raise BadInput("The picture's settings are damaged. Use the PNG as it was saved.") from None


def rendering_of(record: Record) -> Rendering:
    run = table(record, "run")
    dtypes = table(run, "dtypes")
    denoiser = dtypes.get("transformer") or dtypes.get("unet")
    run = {"int8": False, **run} if run else run  # a record without it was made without it
    models = {name: _name(value) for name, value in run.items() if name.endswith("_model")}
    return Rendering.of(run | models | {"dtype": denoiser})


def found_parts(record: Record) -> dict[str, str]:
    """By component, the names of the files that completed its single-file model."""
    parts = {part: _name(name) for part, name in table(table(record, "run"), "parts").items()}
    return {part: name for part, name in parts.items() if part in PARTS and isinstance(name, str)}


def parts_on_offer(parts: Mapping[str, str], library: Library, owner: bool) -> dict[str, str]:
    return {
        part: name
        for part, name in parts.items()
        if any(choice.name == name for choice in library.of_kind(part, owner=owner))
    }


def table(record: Record, key: str) -> Record:
    return value if isinstance(value := record.get(key), dict) else {}


def _name(model: Any) -> Any:
    """We store no path. One from a stranger could make Windows log in to the host that it names."""
    if not isinstance(model, str):
        return model
    path = PureWindowsPath(model.strip())
    is_path = path.root or path.drive.startswith("\\")  # \\?\unc\host\share has no root
    return path.name or None if is_path else model


def input_digests(record: Record, request: Request) -> dict[str, str | None]:
    """By slot, the pictures that its request had. An older PNG has no digests."""
    digests = table(record, "inputs")
    # A mask is optional beside outpainting, so only its digest tells of it.
    optional = (name for name, o in request.options().items() if o.is_picture and not o.is_list)
    slots = [*pictures_of(request), *(name for name in optional if name in digests)]
    return {
        slot: digest if isinstance(digest := digests.get(slot), str) else None for slot in slots
    }


def _known(holder: type[Options], record: Mapping[str, Any]) -> dict[str, Any]:
    """Never a picture: a record comes from anybody, and must not name a file to read."""
    values: dict[str, Any] = {}
    for name, option in holder.options().items():
        if option.is_picture and option.is_list:
            most = option.most_items or 1
            values[name] = [_BLANK] * min(record.get(f"{name}_count", most), most)
        elif name in record and not (option.is_picture or name in _OF_THE_JOB):
            group = option.group
            value = _name(record[name]) if option.model else record[name]
            values[name] = [_known(group, item) for item in value] if group else value
    return values


def sweep_record(
    batch: Batch, loras: Sequence[Sequence[Lora]], public_name: Callable[[str], str]
) -> Record:
    """What a grid records beside its first picture's settings, so that it restores whole.

    ``loras`` is by prompt. Those that not every prompt has become tags again.
    """
    named = [[(public_name(lora.source), lora.weight) for lora in own] for own in loras]
    shared = list(itertools.takewhile(lambda same: len(set(same)) == 1, zip(*named, strict=False)))
    prompts = [
        " ".join([split_tags(prompt)[0], *itertools.starmap(_tag, own[len(shared) :])])
        for prompt, own in zip(batch.request.prompts, named, strict=True)
    ]
    return {
        "settings": [{"name": sweep.name, "values": list(sweep.values)} for sweep in batch.sweeps],
        "prompts": prompts,
        "loras": [{"name": name, "weight": weight} for name, weight in named[0][: len(shared)]],
        "count": batch.request.count,
        "seed": batch.request.seed,
    }


def _tag(name: str, weight: float) -> str:
    return f"<lora:{name}:{weight}>"


def sweep_of(record: Record) -> Batch | None:
    """With blank pictures. None if it is no grid, or one from before grids recorded their sweep."""
    if (sweep := record.get("sweep")) is None:
        return None
    try:
        request = request_of(record | {"loras": sweep["loras"], "seed": sweep["seed"]})
        request = replace(request, prompts=sweep["prompts"], count=sweep["count"])
        texts = [as_typed(each["name"], each["values"]) for each in sweep["settings"][:MOST_SWEEPS]]
    except (KeyError, TypeError):
        raise BadInput("The grid's settings are damaged. Use the PNG as it was saved.") from None
    return Batch(request, sweeps=tuple(Sweep.parse(type(request), text) for text in texts))


def file_records(
    request: Request, copies: Mapping[str, Path], public_name: Callable[[str], str]
) -> list[Record]:
    """Fingerprints of the model files, since many files share a name.

    A LoRA is read from the job's copy, as its trainer may have overwritten the file.
    """
    files = []
    for reference, _ in _models_in(request):
        if fingerprint := _fingerprint(str(copies.get(reference, reference))):
            files.append({"name": public_name(reference), "fingerprint": fingerprint})
    return files


def replaced_files(
    record: Record, request: Request, locate: Callable[[str, str], str]
) -> dict[str, str | None]:
    """The names that now mean another file, each with its kind. ``locate`` takes both."""
    files = table(record, "run").get("files")
    recorded = [file for file in files if isinstance(file, dict)] if isinstance(files, list) else []
    found = {}
    for name, kind in _models_in(request):
        before = [file.get("fingerprint") for file in recorded if file.get("name") == name]
        with contextlib.suppress(StudioError):  # the job says why a name means no single file
            now = before and _fingerprint(locate(name, kind or request.kind))
            if now and any(now != fingerprint for fingerprint in before):
                found[name] = kind
    return found


def _models_in(request: Request) -> list[tuple[str, str | None]]:
    """Each with its kind, which is None for the model itself."""
    found = []

    def collect(name: str | None, kind: str | None) -> str:
        found.append((name or "", kind))
        return name or ""

    request.with_models(collect)
    return found


def _fingerprint(reference: str) -> str | None:
    """None for a folder, a Hub id, or a file that has gone."""
    if not os.path.isfile(path := local_path(reference)):  # noqa: PTH113
        return None
    with contextlib.suppress(StudioError):
        return fingerprint_of(path)[:_FINGERPRINT_DIGITS]
    return None
