"""Calls a network at three sizes, whole and divided, and fits its profile."""

import contextlib
import itertools
import json
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from shardstudio.checkpoints import Part
from shardstudio.errors import ModelError, StudioError
from shardstudio.models.shapes import Shapes
from shardstudio.planning.cost.graph import Count
from shardstudio.planning.cost.profile import (
    Design,
    Linear,
    Port,
    Profile,
    Subject,
    TracedBuffer,
    TracedPiece,
    TracedUnit,
)
from shardstudio.runtime.network import Example, Modules
from shardstudio.runtime.tracing.fitting import COLUMNS, ROWS, Fit
from shardstudio.runtime.tracing.recorder import Life, Record, UnitRecord, record
from shardstudio.runtime.tracing.specimen import Specimen
from shardstudio.runtime.weights import files, loading


def trace(subject: Subject) -> Profile:
    with _blaming_the_model(f"The {subject.class_name} does not run"):
        return _trace(subject)


def layout(design: Design) -> Shapes:
    """The names and shapes that a network's files must have."""
    with _blaming_the_model(f"The {design.class_name} cannot be built"):
        model = loading.build(Part(design.class_name, json.loads(design.config_json)))
    return files.layout_of(model)


@contextlib.contextmanager
def _blaming_the_model(fault: str) -> Iterator[None]:
    try:
        yield
    except StudioError:
        raise
    except Exception as error:
        raise ModelError(
            f"{fault} with its configuration ({type(error).__name__}: {error}). "
            "Download or copy the model again."
        ) from error


_WORK = operator.attrgetter("flops", "attention_flops", "moved_bytes")
_Place = tuple[tuple[int, ...], float, float, int | None]  # a TracedBuffer without its size


@dataclass(frozen=True)
class _Run:
    record: Record
    held_bytes: Counter[_Place]
    summed_bytes: list[int]


def _trace(subject: Subject) -> Profile:
    whole = divided = Specimen(subject, ranks=1)
    whole_runs = divided_runs = _runs(whole)
    most_ranks = whole.network.most_ranks(whole.model)
    ranks = next((n for n in range(2, most_ranks + 1) if most_ranks % n == 0), 1)
    if ranks > 1:
        divided = Specimen(subject, ranks)
        divided_runs = _runs(divided)
    fit, first = Fit(whole_runs, divided_runs, ranks), whole_runs[0]

    def unit(index: int) -> TracedUnit:
        flops, attention_flops, moved_bytes = fit.amounts(
            lambda run: _WORK(run.record.units[index])
        )
        working_bytes = fit.moments(lambda run: _levels(run.record.units[index].changes))
        pieces = (_piece(modules, whole, divided) for modules in whole.units[index])
        linear_flops, input_bytes = fit.amounts(lambda run: _linear_work(run.record.units[index]))
        largest_input = fit.moments(lambda run: run.record.units[index].linear_input_bytes)
        linear = Linear(linear_flops, input_bytes, largest_input)
        return TracedUnit(tuple(pieces), flops, attention_flops, moved_bytes, working_bytes, linear)

    held_bytes = fit.amounts(lambda run: [run.held_bytes[place] for place in first.held_bytes])
    buffers = zip(held_bytes, first.held_bytes, strict=True)
    input_bytes = fit.amounts(lambda run: [life.size_bytes for _, life in run.record.inputs])
    inputs = zip(input_bytes, first.record.inputs, strict=True)
    output_bytes = fit.amounts(lambda run: [life.size_bytes for _, life in run.record.outputs])
    outputs = zip(output_bytes, first.record.outputs, strict=True)
    exchanged = Fit(divided_runs, divided_runs, 1).amounts(lambda run: [sum(run.summed_bytes)])
    renamed, in_turn = whole.network.residual_name, whole.network.taken_in_turn(whole.model)
    return Profile(
        whole.network.patch(whole.model),
        whole.network.batch,
        units=tuple(map(unit, range(len(whole.units)))),
        buffers=tuple(TracedBuffer(size, *place) for size, place in buffers),
        inputs=tuple(Port(name, size, tuple(life.arrivals)) for size, (name, life) in inputs),
        outputs=tuple(
            Port(renamed(name), size, (life.maker or 0,), name in in_turn)
            for size, (name, life) in outputs
        ),
        peak_bytes=fit.moments(lambda run: _levels(run.record.changes)),
        convolution_bytes=fit.moments(lambda run: run.record.convolution_bytes),
        exchanged_bytes=exchanged[0],
        exchanges=len(divided_runs[0].summed_bytes),
        takes_pixels=whole.network.takes_pixels(whole.model),
    )


def _runs(specimen: Specimen) -> list[_Run]:
    runs: list[_Run] = []
    for columns in COLUMNS:
        example = Example(specimen.subject, ROWS, columns)
        arguments = specimen.network.arguments(specimen.model, example)
        specimen.peers.summed_bytes = []
        recorded = record(specimen.model, specimen.units, specimen.subject.method, arguments)
        held_bytes: Counter[_Place] = Counter()
        for life in recorded.lives:
            for place, size_bytes in _buffers(life):
                held_bytes[place] += size_bytes
        runs.append(_Run(recorded, held_bytes, specimen.peers.summed_bytes))
        if not specimen.network.sees_picture:
            return runs * len(COLUMNS)
    return runs


def _linear_work(unit: UnitRecord) -> list[int]:
    return [unit.linear_flops, sum(unit.linear_input_bytes)]


def _levels(changes: list[int]) -> np.ndarray:
    return np.cumsum([0, *changes])


def _buffers(life: Life) -> Iterator[tuple[_Place, int]]:
    """A tensor outside the time of the unit that makes it, and its copies on other cards."""
    assert life.maker is not None
    if life.born != life.maker:
        yield ((life.maker,), life.born, life.died, None), life.size_bytes
    elif life.died > life.born:
        yield ((life.maker,), min(life.born + 1, life.died), life.died, None), life.size_bytes
    # A card runs consecutive units, so one that has an earlier reader has the tensor already.
    holder = life.maker
    for arrival, group in itertools.groupby(life.arrivals, key=life.arrivals.__getitem__):
        readers = tuple(group)
        yield (readers, arrival, life.died, holder), life.copied_bytes
        holder = readers[-1]


def _piece(modules: Modules, whole: Specimen, divided: Specimen) -> TracedPiece:
    def count(paths: Sequence[str]) -> Count:
        pairs = {  # tied weights count once
            weight: share
            for path in paths
            for weight, share in zip(whole.weights[path], divided.weights[path], strict=True)
        }
        modules = [whole.model.get_submodule(path) for path in paths]
        linear = [m.weight for own in modules for m in own.modules() if isinstance(m, nn.Linear)]
        norms = (norm for module in modules for norm in whole.network.modulated_norms(module))
        layers = [norm.linear for norm in norms]
        matrices = [weight for weight in pairs if weight.dim() > 1]
        narrow = whole.subject.dtype != "float32"
        return Count(
            total=sum(weight.numel() for weight in pairs),
            matrices=sum(weight.numel() for weight in matrices),
            divisible=sum(w.numel() for w, share in pairs.items() if share.shape != w.shape),
            float32=sum(w.numel() for w in matrices if narrow and w.dtype == torch.float32),
            modulation=sum((layer.in_features + 1) * layer.out_features for layer in layers),
            modulation_outputs=sum(layer.out_features for layer in layers),
            linear=sum(weight.numel() for weight in linear),
            linear_rows=sum(map(len, linear)),
            largest_linear=max((weight.numel() for weight in linear), default=0),
        )

    calls = (count([path]) for path in modules.paths)
    largest = max(calls, key=lambda call: call.total)
    return TracedPiece(modules.paths, count(modules.paths), modules.is_block, largest)
