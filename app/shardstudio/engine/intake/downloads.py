"""What a request would first have to download, and what stands in the way."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import huggingface_hub

from shardstudio import pipelines, system
from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.hub import repos
from shardstudio.checkpoints.hub.download import free_disk_bytes, missing_bytes, missing_helpers
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.planning import Planner
from shardstudio.units import transfer_text

_OWN_FILES = "If you have the files already, start with --models-dir and their folder."
_OWN_BASE = "If you have that model as a diffusers folder, give the folder as the base."


@dataclass(frozen=True)
class Download:
    text: str
    is_blocked: bool  # so a job would fail
    instead: catalog.Entry | None  # a model that needs no token, in place of one that does


def download_for(subject: Resolved, planner: Planner, offered: Collection[str]) -> Download | None:
    """``offered`` has the names of the models that this user may choose."""
    of_the_stack = missing_bytes(planner.stack, planner.parameters)
    sizes = of_the_stack + Counter(planner.work.download_bytes)
    entries = {name: catalog.find(name) for name in sizes}
    missing = [
        f"{entry.title if entry else name} ({transfer_text(sizes[name])})"
        for name, entry in entries.items()
    ]
    helpers = missing_helpers(planner.stack)
    bases = {words: base for words, base in helpers.items() if base and base.name not in sizes}
    gated = [entry for entry in (*entries.values(), *bases.values()) if entry and entry.gated]
    if missing:
        state = f"Not on this disk yet: {' and '.join([*missing, *bases])}."
    elif helpers:
        size = "It is small." if gated else "It is small, and needs no token."
        state = f"Only {' and '.join(helpers)} is not on this disk yet. {size}"
    else:
        return None

    lacks_token = bool(gated) and not huggingface_hub.get_token()
    obstacles = [_gated_text(entry, has_token=False) for entry in gated if lacks_token]
    if huggingface_hub.is_offline_mode():
        obstacles.append(repos.offline_text())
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
    elif bases:
        sentences.append(_OWN_BASE)
    elif of_the_stack or subject.loras.on_the_hub:
        sentences.append(_OWN_FILES)
    is_gated = catalog.find(subject.selection.model) in gated
    return Download(
        " ".join(sentences),
        bool(obstacles),
        _open_model(subject, offered) if lacks_token and is_gated else None,
    )


def _gated_text(entry: catalog.Entry, has_token: bool) -> str:
    address = f"https://huggingface.co/{entry.repo}"
    if has_token:
        return f"{entry.title} is gated: your account must have accepted its licence at {address}."
    return (
        f"{entry.title} is gated, and there is no token. Accept its licence at {address}, then "
        f"set HF_TOKEN (or run `{system.tool_text('hf')} auth login`) and start again."
    )


def _open_model(subject: Resolved, offered: Collection[str]) -> catalog.Entry | None:
    """One of the same kind comes first, as it takes the same controls and LoRAs."""
    kinds = subject.stack.kind, *pipelines.kinds_of(subject.request.kind)
    entries = (e for kind in kinds for e in catalog.CATALOG.values() if e.kind == kind)
    return next((e for e in entries if e.name in offered and not (e.gated or e.demo)), None)
