"""Fetches and loads a small transformers model, for a helper that runs it on the CPU."""

from typing import Any

import torch
import transformers

from shardstudio.checkpoints import Part
from shardstudio.checkpoints.files.headers import read_shapes
from shardstudio.checkpoints.hub.download import download
from shardstudio.checkpoints.hub.small_models import (
    FILES,
    PROCESSOR,
    TITLES,
    WEIGHTS,
    checked_source,
)
from shardstudio.checkpoints.hub.sources import incomplete
from shardstudio.events import Progress, meter
from shardstudio.worker.service import Channel


def load(
    reference: str, model_class: Any, processor_class: Any, kind: str, channel: Channel
) -> tuple[Any, Any]:
    """The model and its image processor. ``kind`` is the catalog's."""
    source = checked_source(reference, kind)
    download([Part("", source=source, files=FILES)], meter(channel.send, "Downloading"))
    channel.send(Progress(f"Loading {TITLES[kind]}"))
    weights = source.path(WEIGHTS)
    read_shapes(weights, source.name)
    transformers.logging.disable_progress_bar()
    processor = processor_class.from_dict(source.read_json(PROCESSOR))
    model, found = model_class.from_pretrained(
        weights.parent,
        use_safetensors=True,
        use_kernels=False,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers would go on with random values in their place.
    if lacking := [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]:
        raise incomplete(source.name, f"the weight {min(lacking)} is missing or of another shape")
    return model, processor
