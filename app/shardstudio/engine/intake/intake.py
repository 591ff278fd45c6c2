"""Checks a batch without reading its pictures, and gives its job copies of all that it reads."""

import contextlib
import hashlib
import math
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from shardstudio import drafts
from shardstudio.checkpoints.files.headers import read_shapes
from shardstudio.checkpoints.hub import hub_loras
from shardstudio.checkpoints.hub.sources import version_of
from shardstudio.checkpoints.loras.keys import peft_config
from shardstudio.engine import plans
from shardstudio.engine.fleet.fleet import Fleet
from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.engine.helpers.small_models import ControlMaps
from shardstudio.engine.intake import job_settings
from shardstudio.engine.intake.loras import RequestLoras
from shardstudio.engine.intake.preparing import Preparer, variant_loras
from shardstudio.engine.intake.resolve import Resolved, Resolver
from shardstudio.engine.queue.job import Needs, covering
from shardstudio.errors import BadInput
from shardstudio.imaging.control.maps import largest_size
from shardstudio.planning import Workload
from shardstudio.protocol import Update
from shardstudio.requests.batches import Batch
from shardstudio.requests.batches.slots import pictures_of, role_of, with_slots
from shardstudio.settings import Hardware
from shardstudio.store import OWNER, Store
from shardstudio.store.jobs import Spec


class Intake:
    def __init__(
        self,
        resolver: Resolver,
        fleet: Fleet,
        store: Store,
        pool: PicturePool,
        maps: ControlMaps,
        preparer: Preparer,
    ) -> None:
        self._resolver, self._fleet, self._store = resolver, fleet, store
        self._pool, self._maps, self._preparer = pool, maps, preparer
        self.lora_copies = LoraCopies(store)

    def accept(
        self,
        batch: Batch,
        visitor: str,
        hardware: Hardware,
        previews: bool,
        update: Callable[[Update], None],
    ) -> tuple[Spec, Needs]:
        """Raises BadInput. What it returns holds its copies until it is released."""
        resolver, owner = self._resolver, visitor == OWNER
        resolver.check_limits(batch, owner)
        for variant in range(batch.combinations):  # two values may each be right, but not together
            resolver.check_limits(Batch(batch.variant(variant)), owner)
        chosen = resolver.seeded(resolver.choose(batch.request, owner))
        loras = resolver.loras(chosen, owner)
        request = replace(chosen.request, prompts=loras.prompts, loras=())
        parts = {name: getattr(chosen.selection, name) for name in chosen.found}
        spec = Spec(replace(batch, request=request), loras.by_prompt, {}, previews, parts)
        needs = self._needs(spec, loras)
        spec, notices = self.with_rendering(spec, needs, hardware, owner)
        for slot, picture in batch.files():
            self._pool.size(picture, role_of(slot))
        if request.is_tiled:
            variants = map(spec.batch.variant, range(batch.variants))
            tiles = (needs.pipeline.tile_count(v, needs.stack, self._pool.size) for v in variants)
            resolver.check_tiles(request.pictures * sum(tiles), owner)
        with contextlib.ExitStack() as undo:
            spec = replace(spec, batch=self._with_copies(spec.batch, visitor, undo))
            # Now, or their download would hold the queue up.
            self._maps.start(spec.batch.rendering.map_models, update)
            spec = replace(spec, lora_copies=self._copy_loras(loras, update))
            undo.pop_all()
        return spec, replace(needs, notices=(*batch.notices, *needs.notices, *notices))

    def with_rendering(
        self, spec: Spec, needs: Needs, hardware: Hardware, owner: bool
    ) -> tuple[Spec, list[str]]:
        """With the server's settings for those that it leaves open, and notices."""
        asked, look_up = spec.batch.rendering, self._resolver.map_model
        models = {
            kind: look_up(kind, asked.map_models.get(kind), owner) for kind in needs.map_kinds
        }
        asked = asked.with_map_models(models)
        rendering, notices = job_settings.completed(asked, hardware, needs.stack, self._fleet.host)
        return replace(spec, batch=replace(spec.batch, rendering=rendering)), notices

    def measured(self, spec: Spec, needs: Needs) -> Needs:
        """With the size of its results, for which it reads its pictures' headers."""
        batch, pixels = spec.batch, needs.work.width * needs.work.height
        for variant in range(batch.variants):
            with contextlib.suppress(BadInput):  # that file's pictures will fail
                canvas = needs.pipeline.canvas_pixels(batch.variant(variant), self._pool.size)
                pixels = max(pixels, canvas)
        return replace(needs, result_pixels=pixels)

    def hold(self, spec: Spec) -> None:
        """For a job that was accepted before a restart."""
        self._store.inputs.hold(_files(spec))
        self.lora_copies.hold(spec.lora_copies.values())

    def accept_again(self, spec: Spec, update: Callable[[Update], None]) -> tuple[Spec, Needs]:
        """For a job that has ended, and so has given up its copies of the LoRAs."""
        with contextlib.ExitStack() as undo:
            self._store.inputs.hold(_files(spec))
            undo.callback(self._store.inputs.release, _files(spec))
            if not all(file.exists() for file in _files(spec)):
                raise BadInput("The job's input pictures are no longer stored. Ask for it anew.")
            copies = self._copy_loras(RequestLoras((), spec.loras), update)
            undo.callback(self.lora_copies.release, copies.values())
            spec = replace(spec, lora_copies=copies)
            needs = self.needs_of(spec)
            undo.pop_all()
        return spec, needs

    def needs_of(self, spec: Spec) -> Needs:
        """Of a stored job. Its LoRAs are read from its own copies."""
        request, resolver = spec.batch.request, self._resolver
        chosen = resolver.choose(request, True, spec.parts)
        sizes = resolver.lora_sizes(chosen, spec.loras, spec.lora_copies)
        return self._needs(spec, RequestLoras(request.prompts, spec.loras, sizes))

    def release(self, spec: Spec) -> None:
        self._store.inputs.release(_files(spec))
        self.lora_copies.release(spec.lora_copies.values())

    def _needs(self, spec: Spec, loras: RequestLoras) -> Needs:
        batch, works, notices, kinds = spec.batch, [], list[str](), frozenset[str]()
        selections = set()
        for variant in _each_value_once(batch):
            sample = self._sample(spec, variant, loras)
            works.append(_widened(sample) if batch.variants > 1 else sample.work)
            notices += sample.notices
            kinds |= sample.map_kinds
            selections.add(sample.selection)
        if len({selection.controlnets for selection in selections} - {()}) > 1:
            raise BadInput(
                "A control scale of 0 leaves one of the two ControlNets out, which needs another "
                "load. Sweep from 0.01, or make that picture by itself."
            )
        fullest = max(selections, key=lambda selection: len(selection.controlnets))
        work = replace(covering(works), previews=spec.previews)
        return Needs(
            fullest, sample.pipeline, work, loras.sizes, sample.stack, kinds, tuple(notices)
        )

    def _sample(self, spec: Spec, variant: int, loras: RequestLoras) -> Resolved:
        """With stand-ins for its pictures, unless their size counts."""
        request, resolver = spec.batch.variant(variant), self._resolver
        if not request.is_tiled:
            blanks = dict.fromkeys(pictures_of(request), plans.square_stand_in())
            request = with_slots(request, blanks)
        sample = resolver.complete(
            resolver.seeded(resolver.choose(request, True, spec.parts)),
            replace(loras, by_prompt=variant_loras(spec, variant)),
            lambda *arguments: self._preparer.inputs(*arguments)[0],
        )
        sample.pipeline.check_job(sample.inputs)
        return sample

    def _with_copies(self, batch: Batch, visitor: str, undo: contextlib.ExitStack) -> Batch:
        inputs, copies = self._store.inputs, dict[object, Path]()

        def copied(pictures: Mapping[str, object]) -> dict[str, Path]:
            taken = {}
            for slot, picture in pictures.items():
                key = picture if isinstance(picture, Path) else id(picture)
                if key in copies:
                    inputs.hold([copies[key]])
                else:
                    copies[key] = inputs.take(visitor, picture)  # type: ignore[arg-type]
                undo.callback(inputs.release, [copies[key]])
                taken[slot] = copies[key]
            return taken

        try:
            request = with_slots(batch.request, copied(pictures_of(batch.request)))
            return replace(batch, request=request, sources=tuple(map(copied, batch.sources)))
        except OSError as error:
            raise self._store.space_error("The input pictures", error) from None

    def _copy_loras(self, loras: RequestLoras, update: Callable[[Update], None]) -> dict[str, Path]:
        """By source. Those on the Hub are downloaded first."""
        self._fleet.download([hub_loras.lora_part(source) for source in loras.on_the_hub], update)
        files = {source: Path(source) for source in loras.sources}
        fetched = {source: hub_loras.fetched(source) for source in loras.on_the_hub}
        return self.lora_copies.take(files | fetched)


def _files(spec: Spec) -> list[Path]:
    return [file for _, file in spec.batch.files()]


def _each_value_once(batch: Batch) -> Iterator[int]:
    """The variants that differ from the first in at most one swept value."""
    yield 0
    stride = 1
    for sweep in batch.sweeps:
        yield from range(stride, stride * len(sweep.values), stride)
        stride *= len(sweep.values)


def _widened(sample: Resolved) -> Workload:
    """For pictures of any shape, where the size follows them."""
    work, stack = sample.work, sample.stack
    if sample.request.size or sample.request.is_tiled or not pictures_of(sample.request):
        return work
    size = largest_size(stack.native_size, stack.size_multiple)
    size = max(size, (work.width, work.height), key=math.prod)
    return replace(work, width=size[0], height=size[1], references=(size,) * len(work.references))


class LoraCopies:
    """A job works from copies, as a trainer may write the files again at any moment.

    One version of a file always gets the same path, so a worker that has it loads nothing.
    """

    def __init__(self, store: Store) -> None:
        self._store, self.folder = store, store.root / "loras"
        self._users: Counter[Path] = Counter()
        self._copying, self._counting = threading.Lock(), threading.Lock()

    def take(self, files: Mapping[str, Path]) -> dict[str, Path]:
        """Each file's copy, by the same key."""
        taken: dict[str, Path] = {}
        try:
            for key, file in files.items():
                taken[key] = self._take(file)
        except OSError as error:
            self.release(taken.values())
            if not file.exists():
                raise BadInput(f"LoRA {file.name} is no longer there. Put it back.") from None
            raise self._store.space_error(f"LoRA {file.name}", error) from None
        except BaseException:
            self.release(taken.values())
            raise
        return taken

    def hold(self, copies: Iterable[Path]) -> None:
        """Those that were taken before a restart."""
        with self._counting:
            self._users.update(copies)

    def release(self, copies: Iterable[Path]) -> None:
        with self._counting:
            for path in copies:
                self._users[path] -= 1
                if not self._users[path]:
                    del self._users[path]
                    shutil.rmtree(path.parent, ignore_errors=True)

    def remove_unused(self) -> None:
        """A server that was killed leaves some behind, and perhaps not whole."""
        with self._copying, self._counting:
            for folder in set(self.folder.glob("*")) - {copy.parent for copy in self._users}:
                shutil.rmtree(folder, ignore_errors=True)

    def _take(self, source: Path) -> Path:
        with self._copying:
            version = _lora_version(source)
            copy = self.folder / version / source.name
            with self._counting:
                self._users[copy] += 1
            try:
                # A power cut may have cut an earlier copy short.
                if not copy.exists() or copy.stat().st_size != source.stat().st_size:
                    for file in filter(None, (peft_config(source), source)):
                        with drafts.replacing(copy.with_name(file.name)) as draft:
                            shutil.copyfile(file, draft)
                    if _lora_version(source) != version:
                        raise BadInput(f"LoRA {source.name} is being written. Try again shortly.")
                    read_shapes(copy)
            except BaseException:
                self.release([copy])
                raise
        return copy


def _lora_version(path: Path) -> str:
    identity = path, [version_of(file.stat()) for file in (path, peft_config(path)) if file]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
