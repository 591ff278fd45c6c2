"""Turns one variant of a job into what its model gets, shortly before its turn."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import is_dataclass, replace
from typing import Any

from cachetools import LRUCache
from PIL import Image

from shardstudio.checkpoints import Stack
from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.engine.helpers.small_models import ControlMaps
from shardstudio.engine.intake.loras import RequestLoras
from shardstudio.engine.intake.resolve import Resolved, Resolver
from shardstudio.engine.queue.job import Job
from shardstudio.errors import BadInput
from shardstudio.events import Notice
from shardstudio.pipelines import Pipeline, picture_work
from shardstudio.requests.batches.slots import pictures_of, role_of
from shardstudio.requests.batches.sweeps import LORA_WEIGHT
from shardstudio.requests.prepared import Prepared
from shardstudio.requests.tasks import Lora, Request
from shardstudio.store.jobs import Spec
from shardstudio.units import MIB

_KEPT_BYTES = 48 * MIB
_LEAST_BYTES = MIB // 4  # for the request and the models' configurations


def variant_loras(spec: Spec, variant: int) -> tuple[tuple[Lora, ...], ...]:
    """By prompt. A swept weight is that of each prompt's first LoRA."""
    if (weight := spec.batch.swept(variant).get(LORA_WEIGHT)) is None:
        return spec.loras
    if not all(spec.loras):
        raise BadInput("The sweep of LoRA weight needs a LoRA. Add one.")
    return tuple((replace(first, weight=weight), *rest) for first, *rest in spec.loras)


class Preparer:
    """It keeps the recent results. A waiting job holds none, however many are waiting."""

    def __init__(self, resolver: Resolver, pool: PicturePool, maps: ControlMaps) -> None:
        self._resolver, self._pool, self._maps = resolver, pool, maps
        self._lock = threading.Lock()
        self._under_way: set[tuple[Job, int]] = set()
        self._kept: LRUCache[tuple[Job, int], Future[Resolved]] = LRUCache(_KEPT_BYTES, _size_bytes)

    def ready(self, job: Job, variant: int, notify: Callable[[], None]) -> Future[Resolved] | None:
        """Its outcome. If there is none yet, the work starts, and ``notify`` tells of its end."""
        key = job, variant

        def work() -> None:
            outcome = Future[Resolved]()
            try:
                outcome.set_result(self.resolve(job, variant))
            except Exception as error:
                if isinstance(error, BadInput):  # its traceback would only hold the pictures
                    error.__traceback__ = None
                outcome.set_exception(error)
            with self._lock:
                self._under_way.remove(key)
                if not job.outcome:
                    self._kept[key] = outcome
            notify()

        with self._lock:
            if key not in self._kept and key not in self._under_way:
                self._under_way.add(key)
                threading.Thread(target=work, daemon=True).start()
            return self._kept.get(key)

    def forget(self, job: Job) -> None:
        with self._lock:
            for key in [key for key in self._kept if key[0] is job]:
                del self._kept[key]

    def resolve(self, job: Job, variant: int) -> Resolved:
        def prepare(pipeline: Pipeline[Any, Any], request: Request, stack: Stack) -> Prepared:
            inputs, unmade = self.inputs(pipeline, request, stack)
            for blank, region, control in unmade:
                models = job.batch.rendering.map_models
                blank.paste(self._maps.of_region(region, control, blank.size, job.emit, models))
            return inputs

        request = job.batch.variant(variant)
        loras = RequestLoras(
            request.prompts, variant_loras(job.spec, variant), job.needs.lora_sizes
        )
        # Its names were looked up for its visitor when it was accepted.
        chosen = self._resolver.choose(request, True, job.spec.parts)
        resolved = self._resolver.complete(chosen, loras, prepare)
        self._resolver.check_size(resolved.inputs.size, resolved.stack)
        self._resolver.check_prompts(resolved.request)  # a picture may have brought its own
        resolved.pipeline.check_job(resolved.inputs)
        for text in resolved.notices:
            job.emit(Notice(text))
        return replace(resolved, work=replace(resolved.work, previews=job.spec.previews))

    def inputs(
        self, pipeline: Pipeline[Any, Any], request: Request, stack: Stack
    ) -> tuple[Prepared, list[picture_work.Unmade]]:
        pictures = pictures_of(request).items()
        sizes = (self._pool.size(picture, role_of(slot)) for slot, picture in pictures)
        pixels = max(sum(map(math.prod, sizes)), pipeline.canvas_pixels(request, self._pool.size))
        return self._pool.run(pixels, picture_work.prepare, pipeline, request, stack)


def _size_bytes(outcome: Future[Resolved]) -> int:
    images = () if outcome.exception() else _images(outcome.result().inputs)
    size_bytes = sum(
        image.width * image.height * (1 if image.mode == "L" else 4) for image in images
    )
    return min(_KEPT_BYTES, _LEAST_BYTES + size_bytes)


def _images(value: Any) -> Iterator[Image.Image]:
    if isinstance(value, Image.Image):
        yield value
    elif is_dataclass(value):
        yield from _images(tuple(vars(value).values()))
    elif isinstance(value, tuple):
        for item in value:
            yield from _images(item)
