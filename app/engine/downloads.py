"""What a request would first have to download, and what stands in the way. It asks no server."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import huggingface_hub

from app import catalog, pipelines
from app.checkpoints import Stack, hub
from app.checkpoints.download import free_disk_bytes, missing_bytes
from app.checkpoints.single_files import tokenizer_title
from app.engine.resolve import Resolved
from app.planning import Planner
from app.units import transfer_text

_OWN_FILES = "If you have the files already, start with --models-dir and their folder."


@dataclass(frozen=True)
class Download:
    text: str
    is_blocked: bool  # so a job would fail
    instead: catalog.Entry | None  # a model that needs no token, in place of one that does


def download_for(subject: Resolved, planner: Planner, offered: Collection[str]) -> Download | None:
    """``offered`` has the names of the models that this user may choose."""
    sizes = missing_bytes(planner.stack, planner.parameters)
    if lora_bytes := planner.work.lora_download_bytes:
        sizes["a LoRA"] = lora_bytes
    entries = {name: catalog.find(name) for name in sizes}
    missing = [
        f"{entry.title if entry else name} ({transfer_text(sizes[name])})"
        for name, entry in entries.items()
    ]
    if missing:
        state = f"Not on this disk yet: {' and '.join(missing)}."
    elif tokenizers := " and ".join(_missing_tokenizers(planner.stack)):
        state = f"Only {tokenizers} is not on this disk yet. It is small, and needs no token."
    else:
        return None

    gated = [entry for entry in entries.values() if entry and entry.gated]
    lacks_token = bool(gated) and not huggingface_hub.get_token()
    obstacles = [_gated_text(entry, has_token=False) for entry in gated if lacks_token]
    if huggingface_hub.is_offline_mode():
        obstacles.append(hub.offline_text())
    if sizes.total() > (free_bytes := free_disk_bytes()):
        obstacles.append(
            f"The disk has only {transfer_text(free_bytes)} free. Free some space, or point "
            "HF_HOME at a larger disk."
        )
    sentences = [state, *obstacles]
    if not lacks_token:
        sentences += [_gated_text(entry, has_token=True) for entry in gated]
    if not obstacles:
        sentences.append("The first job that fits downloads it.")
    elif missing:
        sentences.append(_OWN_FILES)
    is_gated = catalog.find(subject.selection.model) in gated
    return Download(
        " ".join(sentences),
        bool(obstacles),
        _open_model(subject, offered) if lacks_token and is_gated else None,
    )


def _missing_tokenizers(stack: Stack) -> Iterator[str]:
    for part in stack.helpers.values():
        if part.single_file and not part.source:
            yield tokenizer_title(part)


def _gated_text(entry: catalog.Entry, has_token: bool) -> str:
    address = f"https://huggingface.co/{entry.repo}"
    if has_token:
        return f"{entry.title} is gated: your account must have accepted its licence at {address}."
    return (
        f"{entry.title} is gated, and there is no token. Accept its licence at {address}, then "
        "set HF_TOKEN (or run `hf auth login`) and start again."
    )


def _open_model(subject: Resolved, offered: Collection[str]) -> catalog.Entry | None:
    """One of the same kind comes first, as it takes the same controls and LoRAs."""
    kinds = subject.stack.kind, *pipelines.kinds_of(subject.request.kind)
    entries = (e for kind in kinds for e in catalog.CATALOG.values() if e.kind == kind)
    return next((e for e in entries if e.name in offered and not (e.gated or e.demo)), None)
