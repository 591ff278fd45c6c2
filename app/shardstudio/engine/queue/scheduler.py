"""Sees each picture of the queue through its preparation, a worker, and onto the disk."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from PIL import Image

from shardstudio.engine.fleet.deployment import InFlight
from shardstudio.engine.fleet.fleet import Fleet, MustDownload
from shardstudio.engine.fleet.processes import Abandoned, Workers
from shardstudio.engine.intake.preparing import Preparer
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.engine.queue import faults
from shardstudio.engine.queue.fair_queue import FairQueue
from shardstudio.engine.queue.holding import DiskHold
from shardstudio.engine.queue.job import Job, Placed, effort
from shardstudio.engine.queue.saving import Saver
from shardstudio.engine.queue.tiled import Piece, Tiler
from shardstudio.errors import DoesNotFit
from shardstudio.events import TILES, Done, Drawn, Ending, Notice, Progress
from shardstudio.planning import Plan
from shardstudio.protocol import Draw, Update
from shardstudio.store.jobs import Jobs

_MOST_UNSAVED = 4  # drawn pictures, beyond which the GPUs wait for the disk


class Scheduler:
    """``changed`` is the engine's lock. It guards the queue, its jobs and these attributes."""

    def __init__(
        self,
        changed: threading.Condition,
        fleet: Fleet,
        preparer: Preparer,
        saver: Saver,
        tiler: Tiler,
        stored: Jobs,
        is_new: Callable[[str], bool],
        release: Callable[[Job], None],
        waits_for_the_disk: bool,
    ) -> None:
        self._changed, self._fleet, self._preparer = changed, fleet, preparer
        self._saver, self._tiler = saver, tiler
        self._stored, self._release = stored, release
        self.queue = FairQueue[Job](self._can_start, is_new)
        self.paused, self.closed = stored.paused, False
        self.placing: Job | None = None
        self.last_done: Done | None = None
        self.seconds_per_effort: dict[object, float] = {}  # by pipeline
        self.downloading: list[object] = []  # the ``models`` of jobs
        self._one_download = threading.Lock()  # so that each sees the disk's true free space
        self._unsaved = 0
        self._disk = DiskHold(changed, waits_for_the_disk)
        self.thread = threading.Thread(target=self._schedule, daemon=True)
        self.thread.start()

    @property
    def held(self) -> Progress | None:
        return self._disk.reason

    def decide(self, job: Job, outcome: Ending) -> None:
        """Stored at once, though its pictures may take a moment to stop."""
        with self._changed:
            if not job.outcome:
                job.outcome = outcome
                if not self.closed:  # then it goes on at the next start
                    self._stored.end(job.id, outcome, job.notices)
            job.pending.clear()
            self.settle(job)

    def settle(self, job: Job) -> None:
        """Ends a job that has nothing left to do."""
        if job.ended or job.running or job.pending:
            pass
        elif job.outcome:
            self.queue.remove(job)
            self._preparer.forget(job)
            self._tiler.forget(job)
            if not self.closed:
                self._release(job)
            job.emit(job.outcome)
        elif job.batch.grids and not job.has_tried_grids:
            job.has_tried_grids, job.running = True, 1
            threading.Thread(target=self._grids, args=[job], daemon=True).start()
        elif job.failures:
            self.decide(job, faults.summed_up(job))
        else:
            phases, busy = dict(job.phase_seconds), dict(job.busy_seconds)
            self.last_done = Done(job.elapsed_seconds(), phases, busy)
            self.decide(job, self.last_done)
        self._changed.notify_all()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _can_start(self, job: Job) -> bool:
        return job.known_needs is not None and job.models not in self.downloading

    def _schedule(self) -> None:
        while unplaced := self._next_to_place():
            if _awaits_enlarging(*unplaced[:2]):
                self._enlarge(*unplaced)
            else:
                self._place(*unplaced)
            del unplaced  # or its pictures would stay in memory while the queue is idle

    def _next_to_place(self) -> tuple[Job, int, Resolved] | None:
        """Start pictures as groups have room, until one needs enlarging, planning or loading."""
        with self._changed:
            self.placing = None
            while not self.closed:
                if not (job := self._next_job()):
                    self._changed.wait()
                elif (resolved := self._prepared(job)) is None:
                    continue
                elif (
                    _awaits_enlarging(job, job.pending[0])
                    or not (job.placed and job.placed.deployment.usable)
                    or job.placed.work != resolved.work
                ):
                    self.placing = job
                    return job, job.pending[0], resolved
                elif not self._start(job, resolved, job.placed):
                    self._changed.wait()
                resolved = None
        return None

    def _next_job(self) -> Job | None:
        if self.paused or self.held or self._unsaved >= _MOST_UNSAVED:
            return None
        loaded = [(d.selection, d.hardware) for d in self._fleet.deployments if not d.retired]
        return self.queue.peek(loaded)

    def _prepared(self, job: Job) -> Resolved | None:
        """For its next picture. None after a wait or a failure, when the queue may have changed."""
        index = job.pending[0]
        outcome = self._preparer.ready(job, job.batch.position(index).variant, self._notify)
        if outcome is None:
            self._changed.wait()
        elif isinstance(error := outcome.exception(), Exception):
            self.queue.served(job)  # or a folder of bad files would keep the turn
            faults.fail_variant(job, job.pending.popleft(), faults.failure_of(job, error))
            self.settle(job)
        else:
            return outcome.result()
        return None

    def _enlarge(self, job: Job, index: int, resolved: Resolved) -> None:
        """In this thread, so that no picture starts on the card that an upscaler has."""
        enlarge = functools.partial(self._tiler.enlarge, job, index, resolved)
        with self._changed:
            job.running += 1
            if not resolved.work.tiles:  # or else a job's time would count its model's loading
                job.started = job.started or time.monotonic()
        with self._running(job):
            try:
                tiled = self._disk.written(job, enlarge)
            except Exception as error:
                with self._changed:
                    is_wanted = index in job.pending  # and not cancelled or given up meanwhile
                    if is_wanted and not faults.may_try_again(job, index, error, self._fleet, None):
                        self.queue.served(job)
                        self._give_up(job, index, error)
                return
            with self._changed:
                if not (tiled and index in job.pending):
                    return
                job.tiled[index] = tiled
                if not tiled.tiles:
                    self.queue.served(job)
                    job.pending.remove(index)
                    job.running, self._unsaved = job.running + 1, self._unsaved + 1
                    piece = Piece(job, index, resolved, tiled)
                    threading.Thread(target=self._save_enlarged, args=[piece], daemon=True).start()

    def _place(self, job: Job, index: int, resolved: Resolved) -> None:
        with self._changed:
            if job.batch.variants == 1:  # its true shape is known now
                job.known_needs = replace(job.needs, work=resolved.work)
            rivals = [other.needs.work for other in self.queue.jobs if other.models == job.models]
        try:
            placed = self._fleet.place(job, resolved.work, rivals, lambda: self._unwanted(job))
        except Abandoned:
            return
        except MustDownload as missing:
            with self._changed:
                self.downloading.append(job.models)
            threading.Thread(target=self._download, args=[job, missing], daemon=True).start()
            return
        except Exception as error:
            with self._changed:
                if index not in job.pending:  # it was cancelled or given up meanwhile
                    return
                if faults.may_try_again(job, index, error, self._fleet, None):
                    return
                if faults.is_loss(error) or isinstance(error, DoesNotFit):
                    self.queue.served(job)
                    self._give_up(job, index, error)
                else:
                    self.decide(job, faults.failure_of(job, error))
            return
        before = job.placed and (job.placed.deployment, job.placed.plan.tile_vae)
        if before != (placed.deployment, placed.plan.tile_vae):  # or each file would repeat them
            for note in placed.plan.notes:
                job.emit(Notice(note))
        job.placed = placed

    def _download(self, job: Job, missing: MustDownload) -> None:
        """Jobs for other models go on meanwhile."""

        def update(event: Update) -> None:
            for other in self._waiting_for(job):
                other.emit(event)

        try:
            update(Progress("Waiting to download"))
            with self._one_download:
                self._fleet.download(missing.parts, update, lambda: self._unwanted(job))
        except Abandoned:
            pass
        except Exception as error:
            with self._changed:
                index = job.pending[0] if job.pending else 0
                if not faults.may_try_again(job, index, error, self._fleet, None):
                    self.decide(job, faults.failure_of(job, error))
        finally:
            with self._changed:
                self.downloading.remove(job.models)
                self._changed.notify_all()

    def _waiting_for(self, job: Job) -> list[Job]:
        with self._changed:
            return [o for o in self.queue.jobs if o.models == job.models and not o.outcome]

    def _unwanted(self, job: Job) -> bool:
        """A cancelled job's load goes on if another job is waiting for the same."""
        return self.closed or not self._waiting_for(job)

    def _start(self, job: Job, resolved: Resolved, placed: Placed) -> bool:
        """Whether a group had room for the job's next picture, or its next tile."""
        index, copies = job.pending[0], job.spec.lora_copies
        prompt = job.batch.position(index).prompt
        own = resolved.loras.by_prompt[prompt]
        loras = tuple(replace(lora, source=str(copies[lora.source])) for lora in own)
        picture = InFlight(placed.plan.most_in_flight, (loras, placed.plan.tile_vae))
        if (group := placed.deployment.free_group(picture)) is None:
            return False
        self.queue.served(job)
        placed.deployment.add(group, picture)
        tiled = job.tiled.get(index)
        piece = Piece(job, index, resolved, tiled, tiled.waiting.popleft() if tiled else 0)
        if not (tiled and tiled.waiting):
            job.pending.popleft()
        job.running, job.started = job.running + 1, job.started or time.monotonic()
        task = Draw(
            replace(resolved.inputs, loras=loras),
            resolved.request.prompts[prompt],
            job.batch.seed(index),
            placed.plan.tile_vae,
            job.spec.previews,
        )
        arguments = piece, placed, group, picture, task
        threading.Thread(target=self._picture, args=arguments, daemon=True).start()
        return True

    def _picture(
        self, piece: Piece, placed: Placed, group: Workers, picture: InFlight, task: Draw
    ) -> None:
        job, answers = piece.job, None
        try:
            drawn = group.run(piece.task_from(task), piece.tell, lambda: job.outcome is not None)
            placed.deployment.check_files()
            answers = drawn
        except Exception as error:
            self._drawing_failed(piece, error, placed)
        with self._changed:  # the GPUs go on while the picture is saved
            placed.deployment.in_flight[group].remove(picture)
            self._unsaved += 1
            self._changed.notify_all()
        with self._saving(job):
            if answers:
                self._count(job, placed, answers)
                self._keep(piece, placed.plan, answers[0].image)
                if picture.alone and group is placed.deployment.groups[0]:
                    self._fleet.note_steps(placed, answers[0].step_seconds)

    def _save_enlarged(self, piece: Piece) -> None:
        with self._saving(piece.job):
            self._keep(piece, None, None)

    def _keep(self, piece: Piece, plan: Plan | None, image: Image.Image | None) -> None:
        """Saves a picture, or a tile, and after the last of those their picture."""
        job, index, resolved, tiled, _ = piece
        if tiled and image:
            if not self._disk.written(job, functools.partial(piece.keep_tile, image)):
                return
            with self._changed:
                tiled.drawn += 1
                piece.tell(Progress(TILES))
                if tiled.drawn < tiled.tiles:
                    return
        drawn = tiled.folder if tiled else image
        assert drawn is not None
        save = functools.partial(self._saver.picture, job, index, resolved, plan, drawn)
        if saved := self._disk.written(job, save):
            with self._changed:
                job.made.add(index)
                job.failures_in_a_row = 0
                self._tiler.forget(job, index)
            job.emit(saved)

    @contextlib.contextmanager
    def _saving(self, job: Job) -> Iterator[None]:
        """As ``_running``, for what ``_unsaved`` counts too."""
        with self._running(job):
            try:
                yield
            finally:
                with self._changed:
                    self._unsaved -= 1

    def _grids(self, job: Job) -> None:
        with self._running(job):
            job.emit(Progress("Making the grid"))
            for source in range(job.batch.grids):
                is_wanted = not job.outcome and job.batch.pictures + source not in job.made
                save = functools.partial(self._saver.grid, job, source)
                if is_wanted and (saved := self._disk.written(job, save)):
                    job.emit(saved)

    @contextlib.contextmanager
    def _running(self, job: Job) -> Iterator[None]:
        """The last part of some work that ``job.running`` counts. An error ends the job."""
        try:
            yield
        except Exception as error:
            if not self.closed:
                self.decide(job, faults.failure_of(job, error))
        finally:
            with self._changed:
                job.running -= 1
                if not job.running:
                    job.drop_preview()
                self.settle(job)

    def _count(self, job: Job, placed: Placed, answers: list[Drawn]) -> None:
        plan, phases = placed.plan, answers[0].phase_seconds
        with self._changed:
            for phase, seconds in phases.items():
                job.phase_seconds[phase] += seconds
            for card, seconds in (item for drawn in answers for item in drawn.busy_seconds.items()):
                job.busy_seconds[card] += seconds
            at_once = min(plan.most_in_flight, plan.cards_per_picture) * len(plan.groups)
            rate = sum(phases.values()) / effort(placed.work) / at_once
            self.seconds_per_effort[job.needs.pipeline] = rate

    def _drawing_failed(self, piece: Piece, error: Exception, placed: Placed) -> None:
        job, index, _, tiled, tile = piece
        with self._changed:
            key = (index, tile) if tiled else index
            may_retry = faults.may_try_again(job, key, error, self._fleet, placed.deployment)
            if job.outcome or index in job.failures:  # another of its tiles has failed
                return
            if not may_retry:
                self._give_up(job, index, error)
                return
            if tiled:
                tiled.waiting.appendleft(tile)
            if index not in job.pending:
                job.pending.appendleft(index)
            self.queue.give_turn_back(job)

    def _give_up(self, job: Job, index: int, error: Exception) -> None:
        failure = faults.failure_of(job, error)
        if index in job.pending:
            job.pending.remove(index)
        if faults.is_loss(error):
            faults.fail_pictures(job, [index], failure)
        else:
            faults.fail_variant(job, index, failure)
        if faults.is_hopeless(job, error):
            job.pending.clear()
        self.settle(job)


def _awaits_enlarging(job: Job, index: int) -> bool:
    return job.batch.request.is_tiled and index not in job.tiled
