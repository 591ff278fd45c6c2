"""Decides what is loaded on the GPUs."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from cachetools import TTLCache

from shardstudio.checkpoints import Part, Selection, Stack, resolve
from shardstudio.checkpoints.hub.download import missing_files
from shardstudio.engine import plans
from shardstudio.engine.fleet import profiles
from shardstudio.engine.fleet.deployment import Deployment, fit_together, held_bytes, share_of
from shardstudio.engine.fleet.measurements import Measurements
from shardstudio.engine.fleet.processes import Abandoned, ask_once, never
from shardstudio.engine.queue.job import Job, Placed, covering
from shardstudio.events import Notice, Progress
from shardstudio.planning import Host, Plan, Planner, Workload
from shardstudio.protocol import Fetch, Share, Update
from shardstudio.readings import with_free_memory
from shardstudio.settings import Hardware, Settings

_RETRY_SHARE = 0.9  # of what was planned for a card that ran out of memory
# A new plan must gain both of these on a picture, to be worth loading the models again.
_RELOAD_GAIN, _RELOAD_SECONDS = 1.15, 2.0
_RECENT_SECONDS = 300


def serves_as_well(loaded: Plan, fresh: Plan, prefer: str, tiles: int = 1) -> bool:
    """Both are forecasts for one job."""
    best = fresh.seconds(prefer)
    bearable = max(_RELOAD_GAIN * best, best + _RELOAD_SECONDS / tiles)
    return _draws_same_picture(loaded, fresh) and loaded.seconds(prefer) <= bearable


def _draws_same_picture(plan: Plan, fresh: Plan) -> bool:
    """Tiles that a job could do without would change its picture."""
    return plan.fits and plan.tile_vae <= fresh.tile_vae


def _plan_fitting_both_jobs(own: Planner, plan: Plan, larger: Planner) -> Plan:
    """A job's plan on a placement that larger work can use too, if there is one."""
    larger_plan = plans.outcome(larger)
    if not isinstance(larger_plan, Plan) or _draws_same_picture(larger.refit(plan), larger_plan):
        return plan
    shared = own.refit(larger_plan)
    return shared if _draws_same_picture(shared, plan) else plan


class MustDownload(Exception):
    """The job would fit, but its files are not all here."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts


class Fleet:
    """One thread places jobs. ``changed`` is the engine's lock, and guards ``deployments``."""

    def __init__(
        self,
        settings: Settings,
        host: Host,
        changed: threading.Condition,
        pictures: int | None,
        check_files: Callable[[Stack], list[str]],
    ) -> None:
        self._host, self._changed = host, changed
        self._pictures, self._check_files = pictures, check_files
        self.hang_seconds = settings.hang_seconds
        self.deployments: list[Deployment] = []
        self.measurements = Measurements(host, settings.hang_seconds)
        self._ceiling_bytes: dict[int, int] = {}  # by card, since it ran out of memory
        # By visitor and selection. Whoever has just had a picture will probably want another.
        self._recent: TTLCache[tuple[str, object], Workload] = TTLCache(100, _RECENT_SECONDS)

    @property
    def host(self) -> Host:
        """With what other programs hold now."""
        with self._changed:
            occupied = frozenset(card for loaded in self.deployments for card in loaded.cards)
            if not self.measurements.running:  # the measuring process is not another program
                self._host = with_free_memory(self._host, occupied)
            return self.measurements.applied_to(self._host)

    def planner(
        self,
        stack: Stack,
        work: Workload,
        hardware: Hardware,
        host: Host | None = None,
        unwanted: Callable[[], bool] = never,
    ) -> Planner:
        """For this machine, unless another ``host`` is given."""
        ceilings = None if host else self._ceiling_bytes
        host = host or self.measurements.applied_to(self.host, hardware.via_host)
        # A server keeps its plan for whatever comes, so it plans for full use.
        pictures = self._pictures * work.tiles if self._pictures else 2 * len(host.cards)
        work = replace(work, pictures=max(pictures, work.tiles))
        return profiles.planner(stack, work, host, hardware, ceilings, unwanted)

    def place(
        self, job: Job, work: Workload, rivals: Sequence[Workload], unwanted: Callable[[], bool]
    ) -> Placed:
        """On a deployment that can run this work of a job, loading one if need be.

        ``rivals`` wait for the same models. A placement that serves them too saves a load.
        """
        hardware, measurements = job.hardware, self.measurements
        selection = job.needs.selection
        with self._changed:
            self._recent[job.visitor, selection] = work
        largest = self._largest_work(selection, [work, *rivals])
        job.emit(Progress("Planning"))
        stack = self._stack(job)
        if measurements.are_missing(hardware) and measurements.could_change_the_plan(hardware):
            job.emit(Progress("Measuring the GPUs"))
            self._drain(list(self.deployments), unwanted)  # they have other hardware settings
            measurements.measure(hardware, job.emit, unwanted)
        # Gone before planning, so that the free memory of their cards is read anew.
        self._drain([loaded for loaded in list(self.deployments) if not loaded.usable], unwanted)
        while True:
            if reused := self._reuse(job, stack, work, largest):
                return reused
            planner = self.planner(stack, work, hardware, unwanted=unwanted)
            plan = job.attempt = planner.plan()
            # First, so that its failure unloads nothing. The new files are planned as they are.
            if missing_files(stack.parts):
                raise MustDownload(stack.parts)
            if largest != work:
                for_largest = self.planner(stack, largest, hardware, unwanted=unwanted)
                plan = job.attempt = _plan_fitting_both_jobs(planner, plan, for_largest)
            if self._make_room(job, stack, plan, unwanted):
                continue
            with measurements.self_test(plan.collective_groups, hardware, job.emit):
                if cards := measurements.untimed_group(plan, hardware):
                    measurements.time_collectives(cards, hardware, job.emit, unwanted)
                else:
                    return Placed(self._load(job, stack, planner.host, plan, unwanted), plan, work)

    def forecast(
        self, selection: Selection, stack: Stack, work: Workload, hardware: Hardware
    ) -> Plan:
        """What ``place`` would choose for a job now. Raises DoesNotFit."""
        largest, measurements = self._largest_work(selection, [work]), self.measurements
        if found := self._reusable(stack, work, largest, hardware):
            return found[1]
        planner = self.planner(stack, work, hardware)
        plan = planner.plan()
        if largest != work:
            plan = _plan_fitting_both_jobs(planner, plan, self.planner(stack, largest, hardware))
        is_unmeasured = measurements.running or measurements.are_missing(hardware)
        may_change = is_unmeasured and measurements.could_change_the_plan(hardware)
        if hardware.strategy == "auto" and (
            may_change or measurements.untimed_group(plan, hardware)
        ):
            note = "The job measures the GPUs first, and then chooses its strategy."
            return replace(plan, strategy="auto", notes=(note, *plan.notes))
        return plan

    def note_steps(self, placed: Placed, step_seconds: Sequence[float]) -> None:
        """Of a picture that had its group to itself."""
        loaded = placed.deployment
        if not (loaded.hardware.block_cache or loaded.hardware.compile):
            self.measurements.note_steps(loaded.stack.family.name, placed.plan, step_seconds)

    def retire_all(self) -> list[Deployment]:
        """Under the lock. They take no more pictures, and are to be unloaded outside it."""
        for deployment in self.deployments:
            deployment.retired = True
        self.forget_shortages()
        return list(self.deployments)

    def unload(self, deployments: list[Deployment]) -> None:
        for deployment in deployments:
            deployment.close()
            with self._changed:
                if deployment in self.deployments:
                    self.deployments.remove(deployment)
        self._share_cards()

    @contextlib.contextmanager
    def at_rest(
        self, hardware: Hardware, unwanted: Callable[[], bool]
    ) -> Iterator[tuple[Host, dict[int, int]]]:
        """For the thread that places jobs. Yields what each card has free while nothing draws."""
        self._wait_until_idle(list(self.deployments), unwanted)
        host = self.host
        room = {c.index: host.budget_bytes(c, hardware) for c in host.selected(hardware).cards}
        with self._changed:
            for loaded in self.deployments:
                loaded.share(Share(loaded.needed_bytes, alone=False))  # it gives its cache back
                for gpu in loaded.plan.gpus:
                    if gpu.peak_bytes and gpu.index in room:
                        held = gpu.weights_bytes + host.reserve_bytes(loaded.hardware)
                        room[gpu.index] = max(0, room[gpu.index] - held)
        try:
            yield host, room
        finally:
            self._share_cards()

    def ran_out(self, plan: Plan, cards: Sequence[int], deployment: Deployment | None) -> None:
        """From now on, plan for less on these cards, or on all if none is given."""
        with self._changed:
            others = [loaded for loaded in self.deployments if loaded is not deployment]
            ceilings = dict(self._ceiling_bytes)
            for gpu in plan.gpus:
                if gpu.peak_bytes and (gpu.index in cards or not cards):
                    planned = gpu.needed_bytes + held_bytes(others, gpu.index)
                    lower = int(_RETRY_SHARE * planned)
                    ceilings[gpu.index] = min(lower, ceilings.get(gpu.index, lower))
            self._ceiling_bytes = ceilings

    def forget_shortages(self) -> None:
        self._ceiling_bytes = {}

    def _share_cards(self) -> None:
        with self._changed:
            for loaded in self.deployments:
                others = [other for other in self.deployments if other is not loaded]
                loaded.share(share_of(loaded, others))

    def download(
        self,
        parts: Sequence[Part],
        update: Callable[[Update], None],
        unwanted: Callable[[], bool] = never,
    ) -> None:
        if missing_files(parts):
            seconds, virtual = self.hang_seconds, self._host.backend == "vgpu"
            ask_once(Fetch(tuple(parts)), seconds, update, unwanted, virtual=virtual)

    def _stack(self, job: Job) -> Stack:
        stack = resolve(job.needs.selection, prefer_half=job.hardware.dtype != "float32")
        for text in self._check_files(stack):
            job.emit(Notice(text))
        return stack

    def _largest_work(self, selection: Selection, works: Sequence[Workload]) -> Workload:
        with self._changed:
            recent = [latest for key, latest in self._recent.items() if key[1] == selection]
        return covering([*works, *recent])

    def _reuse(self, job: Job, stack: Stack, work: Workload, largest: Workload) -> Placed | None:
        own = job.placed.deployment if job.placed else None
        if not (found := self._reusable(stack, work, largest, job.hardware, own)):
            return None
        loaded, plan, host = found
        self._make_room(job, stack, plan, never, keep=loaded)
        loaded.selection, loaded.used_at = job.needs.selection, time.monotonic()
        loaded.expect(plan, host)
        self._share_cards()
        job.attempt = plan
        return Placed(loaded, plan, work)

    def _reusable(
        self,
        stack: Stack,
        work: Workload,
        largest: Workload,
        hardware: Hardware,
        own: Deployment | None = None,
    ) -> tuple[Deployment, Plan, Host] | None:
        """``own`` has drawn the job's earlier pictures."""
        for loaded in list(self.deployments):
            if not (loaded.usable and loaded.hardware == hardware and loaded.stack.covers(stack)):
                continue
            planner = self.planner(loaded.stack, work, hardware)
            plan, fresh = planner.refit(loaded.plan), plans.outcome(planner)
            if not (isinstance(fresh, Plan) and _draws_same_picture(plan, fresh)):
                continue
            if (
                loaded is own
                or serves_as_well(plan, fresh, planner.hardware.prefer, work.tiles)
                or (largest != work and self._larger_work_needs(loaded, largest, fresh))
            ):
                return loaded, plan, planner.host
        return None

    def _larger_work_needs(self, loaded: Deployment, largest: Workload, fresh: Plan) -> bool:
        """Whether larger work would only bring the loaded placement back.

        On tight cards, two visitors with two sizes would otherwise cause a load for each picture.
        """
        planner = self.planner(loaded.stack, largest, loaded.hardware)
        on_loaded = planner.refit(loaded.plan)
        return on_loaded.fits and not _draws_same_picture(planner.refit(fresh), on_loaded)

    def _make_room(
        self,
        job: Job,
        stack: Stack,
        plan: Plan,
        unwanted: Callable[[], bool],
        keep: Deployment | None = None,
    ) -> bool:
        """Whether anything was unloaded. Other families stay while all fit, at their peaks."""
        staying: list[Deployment] = []
        leaving = []
        for other in reversed([loaded for loaded in list(self.deployments) if loaded is not keep]):
            may_stay = other.stack.family != stack.family and not job.retried
            if may_stay and fit_together(plan, [*staying, other], is_loaded=keep is not None):
                staying.append(other)
            else:
                leaving.append(other)
        self._drain(leaving, unwanted)
        return bool(leaving)

    def _drain(self, leaving: list[Deployment], unwanted: Callable[[], bool]) -> None:
        """Unload them once their pictures in flight are done."""
        self._wait_until_idle(leaving, unwanted)
        self.unload(leaving)

    def _wait_until_idle(self, deployments: list[Deployment], unwanted: Callable[[], bool]) -> None:
        with self._changed:
            while not all(loaded.idle for loaded in deployments):
                if unwanted():
                    raise Abandoned
                self._changed.wait(0.25)

    def _load(
        self, job: Job, stack: Stack, host: Host, plan: Plan, unwanted: Callable[[], bool]
    ) -> Deployment:
        deployment = Deployment(job.needs.selection, stack, host, job.hardware, plan)
        with self._changed:
            self.deployments.append(deployment)
        self._share_cards()  # the other pipeline gives its cache back
        job.emit(Progress("Starting a worker"))
        try:
            deployment.load(self.hang_seconds, job.emit, unwanted)
        except BaseException:
            self.unload([deployment])
            raise
        self._share_cards()
        return deployment
