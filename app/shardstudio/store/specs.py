"""All that a job was asked to do, and its JSON."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from shardstudio.errors import StudioError
from shardstudio.pipelines import request_type
from shardstudio.requests.batches import Batch, Sweep
from shardstudio.requests.batches.slots import fields_with, pictures_of, slots_in, with_slots
from shardstudio.requests.rendering import Rendering
from shardstudio.requests.tasks import Lora


@dataclass(frozen=True)
class Spec:
    batch: Batch  # its models are looked up, its seed is drawn, and its pictures are stored copies
    loras: tuple[tuple[Lora, ...], ...]  # by prompt
    lora_copies: Mapping[str, Path]  # by source
    previews: bool = False
    # By component, the files that were found for its model. None if they are yet to be sought.
    parts: Mapping[str, str] | None = None


def to_json(spec: Spec, root: Path) -> str:
    """Paths are relative to ``root``, so that the folder can be moved."""

    def relative(files: Mapping[str, object]) -> dict[str, str]:
        return {key: Path(str(file)).relative_to(root).as_posix() for key, file in files.items()}

    request = spec.batch.request
    stored = {
        "task": request.kind,
        "request": asdict(with_slots(request, relative(pictures_of(request)))),
        "sources": [relative(source) for source in spec.batch.sources],
        "sweeps": [asdict(sweep) for sweep in spec.batch.sweeps],
        "loras": [[asdict(lora) for lora in own] for own in spec.loras],
        "lora_copies": relative(spec.lora_copies),
        "previews": spec.previews,
        "rendering": spec.batch.rendering.given,
        "parts": spec.parts,
    }
    return json.dumps(stored, default=Path.as_posix)


def from_json(text: str, root: Path) -> Spec:
    def absolute(files: Mapping[str, str]) -> dict[str, Path]:
        return {key: root / file for key, file in files.items()}

    try:
        stored = json.loads(text)
        task, fields = request_type(stored["task"]), stored["request"]
        batch = Batch(
            task(**fields_with(fields, absolute(dict(slots_in(task, fields))))),
            tuple(map(absolute, stored["sources"])),
            tuple(Sweep(sweep["name"], tuple(sweep["values"])) for sweep in stored["sweeps"]),
            rendering=Rendering(**stored.get("rendering", {})),
        )
        loras = tuple(tuple(Lora(**lora) for lora in own) for own in stored["loras"])
        copies = absolute(stored["lora_copies"])
        return Spec(batch, loras, copies, stored["previews"], stored.get("parts"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StudioError("The stored job is damaged. Ask for it again.") from None
