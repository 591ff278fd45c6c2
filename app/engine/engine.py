"""Takes requests, and sees each picture through a worker and onto the disk."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from app.checkpoints import hub_loras
from app.checkpoints.library import Choice
from app.engine import history, plans
from app.engine.control_maps import ControlMaps
from app.engine.deployment import Deployment, InFlight
from app.engine.fair_queue import FairQueue
from app.engine.fleet import Fleet
from app.engine.job import OWNER, Job
from app.engine.lora_copies import LoraCopies
from app.engine.loras import RequestLoras
from app.engine.processes import Abandoned, WorkerFailed, Workers, ignore
from app.engine.resolve import Chosen, Resolved, Resolver
from app.errors import BadInput, DoesNotFit, StudioError, without_secrets
from app.events import Cancelled, Done, Ending, Failed, Notice, Progress, Queued, Saved
from app.planning import Host, Plan, Planner
from app.protocol import Draw, Drawn, Update
from app.requests import Request, Values
from app.settings import Hardware, Settings

_log = logging.getLogger(__name__)


class Engine:
    def __init__(self, settings: Settings, host: Host, *, pictures: int | None = None) -> None:
        """``pictures`` is how many will ever be wanted, if known; it spares idle replicas."""
        host.selected(settings.hardware)
        self.settings, self.hardware = settings, settings.hardware
        self.resolver = Resolver(settings, virtual=host.backend == "vgpu")
        self.control_maps = ControlMaps(settings)
        self.last_done: Done | None = None
        self._changed = threading.Condition()
        self.fleet = Fleet(settings, host, self._changed, pictures, self.resolver.check_files)
        self._lora_copies = LoraCopies()
        self._queue = FairQueue[Job]()
        self._upcoming: list[Job] | None = None
        self._seconds_per_work: dict[object, float] = {}
        self._closed = False
        self._scheduler = threading.Thread(target=self._schedule, daemon=True)
        self._scheduler.start()

    def submit(
        self,
        request: Request,
        visitor: str = OWNER,
        *,
        folder: Path | None = None,
        previews: bool = False,
        update: Callable[[Update], None] = ignore,
    ) -> Job:
        """Raises BadInput at once for a request that is wrong or over a limit."""
        self._check_room(visitor)
        self.resolver.check_limits(request)
        make_map = functools.partial(self.control_maps.make, update=update)
        resolved = self.resolver.resolve(request, visitor == OWNER, make_map)
        resolved.pipeline.check_job(resolved.inputs)
        folder = folder or history.folder_of(self.settings.data_dir, visitor)
        copies = self._lora_copies.take(self._lora_files(resolved.loras, update))
        resolved = replace(resolved, work=replace(resolved.work, previews=previews))
        job = Job(resolved, self.hardware, visitor, folder, previews, copies)
        for text in resolved.notices:
            job.emit(Notice(text))
        with self._changed:
            try:
                self._check_room(visitor)
            except BadInput:
                self._lora_copies.release(copies.values())
                raise
            self._queue.add(job)
            self._notify()
        return job

    def choices(self, task_or_kind: str, owner: bool) -> list[Choice]:
        """The models for a task, or the parts of a kind such as vae or lora."""
        return self.resolver.choices(task_or_kind, owner)

    def public_name(self, reference: str) -> str:
        return self.resolver.library.public_name(reference)

    def recommended(self, task: str, values: Values, owner: bool) -> Chosen:
        """The pipeline for these fields of a request, and its values for those left open."""
        return plans.recommended(self.resolver, task, values, owner)

    def subject(self, task: str, values: Values, owner: bool, *, typical: bool = False) -> Resolved:
        """What to plan for, from the fields of a request that may lack its pictures."""
        return plans.subject(self.resolver, task, values, owner, typical=typical)

    def planner(self, subject: Resolved, hardware: Hardware, host: Host | None = None) -> Planner:
        """For this machine, unless another ``host`` is given."""
        return self.fleet.planner(subject.stack, subject.work, hardware, host)

    def jobs(self, visitor: str | None = None) -> list[Job]:
        """Those that have not ended: a visitor's, or everyone's."""
        with self._changed:
            return [job for job in self._queue.jobs if visitor in (None, job.visitor)]

    def cancel(self, job: Job) -> None:
        self._decide(job, Cancelled())

    def standing(self, job: Job) -> Queued | None:
        """Where a job stands, if none of its pictures has started."""
        with self._changed:
            if job.started or job.outcome:
                return None
            if self._upcoming is None:
                self._upcoming = self._queue.upcoming(self._loaded())
            ahead = self._upcoming[: self._upcoming.index(job)]
            ahead += [other for other in self._queue.jobs if other.running]
        if not ahead:
            return None
        rates = [self._seconds_per_work.get(other.resolved.pipeline) for other in ahead]
        wait = sum((rate or 0) * _work(other) for rate, other in zip(rates, ahead, strict=True))
        return Queued(len(set(ahead)), wait if all(rates) else None)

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
            if self._queue.jobs:
                raise BadInput(
                    "Jobs are running or waiting. Cancel them, or wait, and then unload."
                )
            loaded = list(self.fleet.deployments)
            for deployment in loaded:
                deployment.retired = True
            self.fleet.forget_shortages()
        self.fleet.unload(loaded)
        self.control_maps.close()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for job in self.jobs():
                self.cancel(job)
            self._notify()
        self.fleet.unload(list(self.fleet.deployments))
        self.control_maps.close()
        self._scheduler.join(timeout=10)
        self._lora_copies.close()

    def _lora_files(self, loras: RequestLoras, update: Callable[[Update], None]) -> dict[str, Path]:
        """By source. Those on the Hub are downloaded first."""
        self.fleet.download([hub_loras.lora_part(source) for source in loras.on_the_hub], update)
        files = {source: Path(source) for source in loras.sources}
        return files | {source: hub_loras.fetched(source) for source in loras.on_the_hub}

    def _check_room(self, visitor: str) -> None:
        limits = self.settings.limits
        if len(self.jobs()) >= limits.max_queue:
            raise BadInput(f"The queue is full, at {limits.max_queue} jobs. Try again shortly.")
        if visitor != OWNER and len(self.jobs(visitor)) >= limits.max_visitor_queue:
            raise BadInput(
                f"You have {limits.max_visitor_queue} jobs waiting, which is the limit. Let one "
                "finish."
            )

    def _notify(self) -> None:
        self._upcoming = None
        self._changed.notify_all()

    def _loaded(self) -> list[object]:
        return [(d.selection, d.hardware) for d in self.fleet.deployments if not d.retired]

    def _schedule(self) -> None:
        while job := self._next_to_place():
            try:
                placed = self.fleet.place(job, lambda job=job: self._unwanted(job))  # type: ignore[misc]
            except Abandoned:
                continue
            except Exception as error:
                self._failed(job, error, None)
                continue
            for note in placed[1].notes:
                job.emit(Notice(note))
            job.placed = placed

    def _unwanted(self, job: Job) -> bool:
        """A cancelled job's load goes on if another job is waiting for the same."""
        return self._closed or not any(
            o.models == job.models and not o.outcome for o in self.jobs()
        )

    def _next_to_place(self) -> Job | None:
        """Start pictures as groups have room, until a job needs planning or loading."""
        with self._changed:
            while not self._closed:
                if (job := self._queue.peek(self._loaded())) is None:
                    self._changed.wait()
                    continue
                if not (job.placed and job.placed[0].usable):
                    return job
                deployment, plan = job.placed
                loras = job.inputs(job.pending[0]).loras
                picture = InFlight(plan.most_in_flight, (loras, plan.tile_vae))
                if (group := deployment.free_group(picture)) is None:
                    self._changed.wait()
                    continue
                self._queue.served(job)
                deployment.add(group, picture)
                job.running, job.started = job.running + 1, job.started or time.monotonic()
                arguments = job, job.pending.popleft(), deployment, plan, group, picture
                threading.Thread(target=self._picture, args=arguments, daemon=True).start()
                self._notify()
        return None

    def _picture(
        self,
        job: Job,
        index: int,
        deployment: Deployment,
        plan: Plan,
        group: Workers,
        picture: InFlight,
    ) -> None:
        def relay(update: Update) -> None:
            job.emit(replace(update, picture=index) if isinstance(update, Progress) else update)

        prompt, seed = job.picture(index)
        task = Draw(job.inputs(index), prompt, seed, plan.tile_vae, job.previews)
        try:
            try:
                answers = group.run(task, relay, lambda: job.outcome is not None)
            except Exception as error:
                self._failed(job, error, deployment, index)
                answers = None
            finally:
                with self._changed:  # the GPUs go on while the picture is saved
                    deployment.in_flight[group].remove(picture)
                    self._notify()
            if answers:
                self._save(job, index, answers, plan)
                is_plain = not (job.hardware.block_cache or job.hardware.compile)
                if is_plain and picture.alone and group is deployment.groups[0]:
                    family = deployment.stack.family.name
                    self.fleet.measurements.note_steps(family, plan, answers[0].step_seconds)
        except Exception as error:
            self._failed(job, error, None)
        finally:
            with self._changed:
                job.running -= 1
                self._settle(job)

    def _save(self, job: Job, index: int, answers: list[Drawn], plan: Plan) -> None:
        seed, kind = job.picture(index)[1], job.resolved.request.kind
        record = None
        if not self.settings.no_metadata:
            record = history.record_of(job, index, plan, self.public_name)
        assert answers[0].image is not None
        path = history.save(
            job.finish(answers[0].image), job.folder, f"{kind}-{index:03d}-{seed}", record
        )
        with self._changed:
            for phase, seconds in answers[0].phase_seconds.items():
                job.phase_seconds[phase] += seconds
            for card, seconds in (item for drawn in answers for item in drawn.busy_seconds.items()):
                job.busy_seconds[card] += seconds
            at_once = min(plan.most_in_flight, plan.cards_per_picture) * len(plan.groups)
            self._seconds_per_work[job.resolved.pipeline] = (
                sum(answers[0].phase_seconds.values()) / _work(job) / at_once
            )
        job.emit(Saved(index, path, seed))

    def _failed(
        self, job: Job, error: Exception, deployment: Deployment | None, index: int | None = None
    ) -> None:
        if isinstance(error, WorkerFailed) and error.failure.kind == "memory":
            cards = error.failure.cards
            fault = f"{f'GPU {cards[0]}' if len(cards) == 1 else 'A GPU'} ran out of memory"
            if self._retry_with_headroom(job, cards, deployment, index):
                job.emit(Notice(f"{fault}. Trying again with more headroom."))
                return
            error = StudioError(
                f"{fault} twice, the second time with more headroom. Close other programs that "
                "use it, choose a smaller size, or try again, which leaves more still."
            )
        if isinstance(error, DoesNotFit) and job.retried:  # the request was not at fault
            error = StudioError(str(error))
        if not isinstance(error, StudioError):
            _log.error("A job failed", exc_info=error)
            error = StudioError(f"The job failed with {type(error).__name__}: {error}")
        self._decide(job, Failed(without_secrets(str(error)), isinstance(error, BadInput)))

    def _retry_with_headroom(
        self, job: Job, cards: Sequence[int], deployment: Deployment | None, index: int | None
    ) -> bool:
        with self._changed:
            # Several pictures in flight on the same plan count as one attempt.
            same_attempt = deployment is not None and deployment.retired
            if job.attempt:
                self.fleet.ran_out(job.attempt, cards, deployment)
            if deployment:
                deployment.retired = True
            if job.retried and not same_attempt:
                return False
            job.retried = True
            if index is not None and not job.outcome:
                job.pending.appendleft(index)
            self._notify()
        return True

    def _decide(self, job: Job, outcome: Ending) -> None:
        with self._changed:
            job.outcome = job.outcome or outcome
            job.pending.clear()
            self._settle(job)

    def _settle(self, job: Job) -> None:
        if not (job.ended or job.running or job.pending):
            if job.outcome is None:
                job.outcome = Done(
                    job.elapsed_seconds(), dict(job.phase_seconds), dict(job.busy_seconds)
                )
                self.last_done = job.outcome
            self._queue.remove(job)
            self._lora_copies.release(job.lora_copies.values())
            job.emit(job.outcome)
        self._notify()


def _work(job: Job) -> int:
    work = job.resolved.work
    return work.steps * work.width * work.height


def require_owner(visitor: str, action: str) -> None:
    if visitor != OWNER:
        raise BadInput(f"Only the owner of this server can {action}.")
