"""What a sweep's grid records beside its first picture's settings, so that it restores whole."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardstudio.errors import BadInput
from shardstudio.imaging.metadata.png_record import Record
from shardstudio.pipelines.records.request_records import request_of
from shardstudio.requests.batches import Batch, Sweep
from shardstudio.requests.batches.sweeps import MOST_SWEEPS, as_typed
from shardstudio.requests.prompts.prompt_tags import split_tags
from shardstudio.requests.tasks import Lora


def record_of(
    batch: Batch, loras: Sequence[Sequence[Lora]], public_name: Callable[[str], str]
) -> Record:
    """``loras`` is by prompt. Those that not every prompt has become tags again."""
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


def batch_of(record: Record) -> Batch | None:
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
