"""What the page, the API and ``generate`` ask for: jobs, their state, and plans."""

import contextlib
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cachetools import LRUCache

from shardstudio import pipelines
from shardstudio.engine import plans
from shardstudio.engine.exporting import Exporter
from shardstudio.engine.fleet.fleet import Fleet
from shardstudio.engine.fleet.idle import IdleUnloader
from shardstudio.engine.fleet.processes import ignore
from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.engine.helpers.small_models import ControlMaps, Selector
from shardstudio.engine.intake import job_settings
from shardstudio.engine.intake.admission import Admission, ResultQuota
from shardstudio.engine.intake.intake import Intake
from shardstudio.engine.intake.preparing import Preparer
from shardstudio.engine.intake.resolve import Chosen, Resolved, Resolver
from shardstudio.engine.queue import faults, naming, summaries
from shardstudio.engine.queue.job import Job, Needs
from shardstudio.engine.queue.saving import Saver
from shardstudio.engine.queue.scheduler import Scheduler
from shardstudio.engine.queue.summaries import Counts, Summary
from shardstudio.engine.queue.tiled import Tiler
from shardstudio.errors import BadInput, StudioError
from shardstudio.events import Cancelled, Done, Failed, Notice, Progress, Queued
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records import request_records
from shardstudio.planning import Host, Planner
from shardstudio.protocol import Update
from shardstudio.requests.batches import Batch
from shardstudio.requests.rendering import Rendering
from shardstudio.requests.tasks import Request, Values
from shardstudio.settings import Hardware, Settings
from shardstudio.store import OWNER, Store
from shardstudio.store.erasing import Kept
from shardstudio.store.jobs import KEPT_DAYS, JobRow, Result, Spec

_STOPPING = Failed("The server is stopping. The job goes on when it starts again.")
_LAST_SAVES_SECONDS = 5


class Engine:
    def __init__(
        self,
        settings: Settings,
        host: Host,
        *,
        pictures: int | None = None,
        store: Store | None = None,
    ) -> None:
        """``pictures`` is how many will ever be wanted, if known; it spares idle replicas.

        It goes on with the open jobs of ``store``, and closes that as it ends.
        """
        host.selected(settings.hardware)
        self.settings, self.hardware = settings, settings.hardware
        self.store = store or Store(settings.data_dir)
        self.resolver = Resolver(settings, virtual=host.backend == "vgpu")
        self.control_maps, self.pool = ControlMaps(settings), PicturePool()
        self.selector = Selector(settings, self.pool)
        self._changed = threading.Condition()
        self.fleet = Fleet(settings, host, self._changed, pictures, self.resolver.check_files)
        self.preparer = Preparer(self.resolver, self.pool, self.control_maps)
        self._intake = Intake(
            self.resolver, self.fleet, self.store, self.pool, self.control_maps, self.preparer
        )
        self.exporter = Exporter(self.store, self.pool)
        self._known: LRUCache[str, bool] = LRUCache(10_000)
        public_name = self.resolver.library.public_name
        self._scheduler = Scheduler(
            self._changed,
            self.fleet,
            self.preparer,
            Saver(self.store, self.pool, None if settings.no_metadata else public_name),
            Tiler(self.store.root / "tiles", self.pool, self.fleet),
            self.store.jobs,
            self.is_new,
            self._release,
            waits_for_the_disk=store is not None,  # nobody watches `generate` to mend its disk
        )
        self._quota = ResultQuota(settings.limits, self.store.history.visitors_folder)
        self._queue = self._scheduler.queue
        self._admission = Admission(settings.limits, self._changed, self._queue.jobs, self.is_new)
        self._unloader = IdleUnloader(
            self.fleet, self._changed, self._is_idle, settings.unload_after
        )
        if self.store.lasting:
            self._resume()
        self.store.keep_pruning(settings.limits.max_visitor_uploads)

    def submit(
        self,
        request: Request | Batch,
        visitor: str = OWNER,
        *,
        folder: Path | None = None,
        skip_existing: bool = False,
        previews: bool = False,
        update: Callable[[Update], None] = ignore,
    ) -> Job:
        """Raises BadInput for a request that is wrong or over a limit.

        With a ``folder``, the files go there as the batch's output says, and not into History.
        """
        batch = request if isinstance(request, Batch) else Batch(request)
        if skip_existing and folder:
            naming.check_repeatable(batch, folder)
        with self._admission.place(visitor) as joined:
            hardware = self.hardware
            spec, needs = self._intake.accept(batch, visitor, hardware, previews, update)
            job = self._job(secrets.token_hex(8), visitor, spec, needs.notices, folder)
            with self._adding_to_queue(job, needs, hardware, joined):
                if skip_existing:
                    job.names.check_apart()
                there = naming.existing(job.names, batch, folder) if folder else set()
                self.store.jobs.add(job.id, visitor, spec, job.rank, job.notices)
                if skip_existing and there:
                    self._skip(job, there)
        return job

    def check_room(self, visitor: str) -> None:
        """Raises QueueFull, for a caller that has much to do before it can submit."""
        with self._changed:
            self._admission.check(visitor)

    def _skip(self, job: Job, numbers: set[int]) -> None:
        """They count as its results, so that a grid has them too."""
        pictures = job.batch.pictures
        for number in numbers:
            seed = job.batch.seed(number) if number < pictures else None
            self.store.jobs.add_result(job.id, Result(number, job.names[number].name, seed))
        job.skip(numbers)
        skipped = pictures - len(job.pending)
        job.emit(Notice(f"Skipped, as they are there already: {skipped} of {pictures} pictures."))

    def retry(self, job_id: object, visitor: str) -> Job:
        """Makes the pictures that a failed or cancelled job lacks, with its seeds and settings."""
        row, stored = self.row(job_id, visitor), self.store.jobs

        with self._admission.place(visitor) as joined:
            spec, needs = self._intake.accept_again(stored.spec(row.id), ignore)
            job = self._job(row.id, visitor, spec, needs.notices)
            job.skip(result.picture for result in stored.results(row.id) if result.seed is not None)
            with self._adding_to_queue(job, needs, self.hardware, joined):
                if self.row(row.id, visitor).state not in ("failed", "cancelled"):
                    raise BadInput("Only a failed or cancelled job can be tried again.")
                if self.find(row.id):
                    raise BadInput("That job is still stopping. Try again in a moment.")
                stored.reopen(row.id, job.spec, job.rank)
                job.skip(result.picture for result in stored.results(row.id))
        return job

    def remove(self, job_id: object, visitor: str) -> Kept:
        """Removes an ended job that has no pictures, with all that belongs to it alone."""
        row = self.row(job_id, visitor)
        if row.state == "open":
            raise BadInput("That job is still open. Cancel it first.")
        if self.find(row.id):
            raise BadInput("That job is still stopping. Try again in a moment.")
        return self.store.eraser.remove_job(visitor, row.id)

    def row(self, job_id: object, visitor: str) -> JobRow:
        """Another visitor's job is answered as one that does not exist."""
        is_id = isinstance(job_id, str) and job_id.isascii()
        row = self.store.jobs.find(str(job_id)) if is_id else None
        if row is None or row.visitor != visitor:
            raise BadInput(
                f"You have no job with that id. One that has ended is kept for {KEPT_DAYS} days."
            )
        return row

    def find(self, job_id: str) -> Job | None:
        return next((job for job in self.jobs() if job.id == job_id), None)

    def jobs(self, visitor: str | None = None) -> list[Job]:
        """Those that have not ended: a visitor's, or everyone's."""
        with self._changed:
            return [job for job in self._queue.jobs if visitor in (None, job.visitor)]

    def summaries(self, visitor: str, most_ended: int) -> list[Summary]:
        """Its open jobs in their order, and then the latest of each task that have ended."""
        return self.summed_up(self.store.jobs.of(visitor, pipelines.tasks(), most_ended))

    def summed_up(self, rows: Sequence[JobRow]) -> list[Summary]:
        with self._changed:
            live = {job.id: job for job in self._queue.jobs}
            return [summaries.summary_of(row, live.get(row.id), self._scheduler) for row in rows]

    def progress(self, job: Job) -> Progress | Queued:
        with self._changed:
            return job.progress if job.outcome else summaries.progress_of(job, self._scheduler)

    def counts(self) -> dict[str, Counts]:
        """By visitor."""
        counts: dict[str, Counts] = {}
        for job in self.jobs():
            jobs, pictures = counts.get(job.visitor, (0, 0))
            counts[job.visitor] = Counts(jobs + 1, pictures + job.pictures_left)
        return counts

    def cancel(self, job: Job) -> None:
        """Raises StudioError if the disk takes no note of it, as a restart would run the job."""
        with self._changed:
            if not job.outcome:
                self.store.jobs.cancel(job.id)
            self._scheduler.decide(job, Cancelled())

    def to_front(self, job: Job) -> None:
        with self._changed:
            if not job.ended:
                self._queue.to_front(job)
                self._changed.notify_all()
                self.store.jobs.set_rank(job.id, job.rank)

    @property
    def paused(self) -> bool:
        return self._scheduler.paused

    def pause(self, paused: bool, visitor: str = OWNER) -> None:
        """Pictures that have started are finished."""
        require_owner(visitor, "pause the queue")
        with self._changed:
            self._scheduler.paused = paused
            self._changed.notify_all()
            self.store.jobs.paused = paused

    @property
    def last_done(self) -> Done | None:
        return self._scheduler.last_done

    def is_new(self, visitor: str) -> bool:
        """Until its first picture, which makes its folder. A cookie costs nothing to get."""
        with self._changed:
            if visitor != OWNER and visitor not in self._known:
                if not self.store.history.folder(visitor).exists():
                    return True
                self._known[visitor] = True
            return False

    def recommended(self, task: str, values: Values, owner: bool) -> Chosen:
        """The pipeline for these fields of a request, and its values for those left open."""
        return plans.recommended(self.resolver, task, values, owner)

    def subject(
        self, task: str, values: Values, owner: bool, map_models: Mapping[str, str] | None = None
    ) -> Resolved:
        """What to plan for, from the fields of a request that may lack its pictures."""
        return plans.subject(
            self.resolver, task, values, owner, typical=True, map_models=map_models
        )

    def planner(self, subject: Resolved, hardware: Hardware, host: Host | None = None) -> Planner:
        """For this machine, unless another ``host`` is given."""
        return self.fleet.planner(subject.stack, subject.work, hardware, host)

    def hardware_for(self, rendering: Rendering, subject: Resolved) -> Hardware:
        """That of a new job which asks for these settings."""
        hardware, stack, host = self.hardware, subject.stack, self.fleet.host
        rendering, _ = job_settings.completed(rendering, hardware, stack, host)
        return job_settings.hardware_for(rendering, hardware, stack, host)

    def unusual(self, rendering: Rendering, task: str, values: Values, owner: bool) -> Rendering:
        """Those of a picture's settings that a new job with these fields would not get."""
        try:
            stack = self.recommended(task, values, owner).stack
        except StudioError:  # its model is not here
            return rendering
        public_name = self.resolver.library.public_name
        models = {kind: public_name(model) for kind, model in self.settings.map_models.items()}
        return job_settings.differences(rendering, self.hardware, stack, self.fleet.host, models)

    def set_hardware(self, hardware: Hardware, visitor: str = OWNER) -> None:
        """For jobs submitted from now on."""
        require_owner(visitor, "change the hardware settings")
        self.fleet.host.selected(hardware)
        if hardware != self.hardware:
            self.fleet.forget_shortages()
        self.hardware = hardware

    def unload(self, visitor: str = OWNER) -> None:
        require_owner(visitor, "unload the models")
        with self._changed:
            if self._needs_the_gpus():
                raise BadInput(
                    "Jobs are running or waiting. Pause the queue or cancel them, let the running "
                    "pictures end, and then unload."
                )
            retired = self.fleet.retire_all()
        self.fleet.unload(retired)
        self.control_maps.unload()
        self.selector.unload()

    def _needs_the_gpus(self) -> bool:
        is_busy = self._scheduler.placing or any(job.running for job in self._queue.jobs)
        return bool(self._queue.jobs and (is_busy or not self.paused))

    def _is_idle(self) -> bool:
        is_starting = self._admission.has_arrivals or self._scheduler.placing
        return not (is_starting or self._needs_the_gpus())

    @property
    def is_healthy(self) -> bool:
        """Whether jobs go on. A pause is no fault, but a disk that takes no picture is."""
        scheduler = self._scheduler
        return scheduler.thread.is_alive() and not (scheduler.closed or scheduler.held)

    def close(self) -> None:
        self._unloader.close()
        with self._changed:
            self._scheduler.closed = True
            for job in self.jobs():
                self._scheduler.decide(job, _STOPPING if self.store.lasting else Cancelled())
            self._changed.notify_all()
        self.fleet.unload(list(self.fleet.deployments))
        self.control_maps.close()
        self.selector.close()
        self.pool.close()
        self._scheduler.thread.join(timeout=10)
        with self._changed:
            self._changed.wait_for(lambda: not self._queue.jobs, _LAST_SAVES_SECONDS)
        self.store.close()

    def _job(
        self,
        job_id: str,
        visitor: str,
        spec: Spec,
        notices: Sequence[str],
        folder: Path | None = None,
    ) -> Job:
        history = self.store.history.folder(visitor)
        job = Job(job_id, visitor, spec, self.hardware, folder or history)
        job.is_for_history = folder is None
        for text in notices:
            job.emit(Notice(text))
        return job

    @contextlib.contextmanager
    def _adding_to_queue(
        self, job: Job, needs: Needs, hardware: Hardware, joined: Callable[[], None]
    ) -> Iterator[None]:
        """Its body stores the job, which only then counts as accepted."""
        with contextlib.ExitStack() as undo:
            undo.callback(self._intake.release, job.spec)
            self._make_ready(job, needs, hardware)
            stored_bytes = Counter[str]() if job.visitor == OWNER else self._quota.stored_bytes()
            with self._changed:
                if self._scheduler.closed:
                    raise StudioError("The server is stopping. Ask again when it has started.")
                if job.visitor != OWNER:
                    self._quota.check(job, self._queue.jobs, stored_bytes)
                job.rank = self._queue.next_rank()
                yield
                undo.pop_all()
                joined()
                self._queue.add(job)
                self._scheduler.settle(job)

    def _make_ready(self, job: Job, needs: Needs, hardware: Hardware) -> None:
        """Gives it the hardware for its own settings, and last of all the needs to start with."""
        if job.batch.rendering.dtype is None:
            self._complete_rendering(job, needs, hardware)
        rendering, host = job.batch.rendering, self.fleet.host
        job.hardware = job_settings.hardware_for(rendering, hardware, needs.stack, host)
        if job.hardware != hardware:
            own = job_settings.in_words(rendering.with_map_models({}))
            job.emit(Notice(f"This job has its own settings, not the server's: {own}."))
        job.known_needs = needs if job.visitor == OWNER else self._intake.measured(job.spec, needs)

    def _complete_rendering(self, job: Job, needs: Needs, hardware: Hardware) -> None:
        """For a job that was stored without. A picture that it has made says what it had."""
        spec = job.spec
        for result in self.store.jobs.results(job.id):
            with contextlib.suppress(BadInput):
                rendering = request_records.rendering_of(read_record(job.folder / result.name))
                spec = replace(spec, batch=replace(spec.batch, rendering=rendering))
                break
        job.revise(self._intake.with_rendering(spec, needs, hardware, owner=True)[0])
        with contextlib.suppress(StudioError):  # the next start then does the same
            self.store.jobs.set_spec(job.id, job.spec)

    def _release(self, job: Job) -> None:
        self._unloader.note_use()
        self._intake.release(job.spec)
        self.store.eraser.job_ended(job.id, job.visitor)

    def _resume(self) -> None:
        """Their models are looked up in the background, so that the page comes up first."""
        stored = self.store.jobs
        with self._changed:
            for row in stored.open():
                try:
                    job = self._job(row.id, row.visitor, stored.spec(row.id), row.notices)
                except StudioError as error:
                    stored.end(row.id, Failed(str(error)))
                    continue
                job.rank = row.rank
                job.skip(result.picture for result in stored.results(row.id))
                self._intake.hold(job.spec)
                self._queue.add(job)
            self._intake.lora_copies.remove_unused()
        threading.Thread(target=self._look_up, args=[self.jobs()], daemon=True).start()

    def _look_up(self, jobs: list[Job]) -> None:
        for job in jobs:
            try:
                if not job.outcome:
                    self._make_ready(job, self._intake.needs_of(job.spec), self.hardware)
            except Exception as error:
                self._scheduler.decide(job, faults.failure_of(job, error))
            with self._changed:
                self._scheduler.settle(job)


def require_owner(visitor: str, action: str) -> None:
    if visitor != OWNER:
        raise BadInput(f"Only the owner of this server can {action}.")
