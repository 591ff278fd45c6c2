"""Worker processes, in groups that live and die together."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from concurrent import futures
from typing import Any, TypeVar

from shardstudio import protocol, system
from shardstudio.checkpoints.hub.download import remove_abandoned_parts
from shardstudio.engine.fleet import launching
from shardstudio.errors import BadInput, StudioError
from shardstudio.events import Progress
from shardstudio.families import FAMILIES
from shardstudio.machine import builds, monitor
from shardstudio.protocol import (
    SETUP,
    Failure,
    Outcome,
    Report,
    Result,
    Share,
    Stop,
    Stopped,
    Update,
)
from shardstudio.worker import entry

_Value = TypeVar("_Value")
_POLL_SECONDS = 0.05
_LINK_TEST_SECONDS = 6  # for each rank, once all have begun. NCCL takes longer to start on many.
_OTHER_RANKS_SECONDS = 1.0  # for which a failure waits for theirs
_WSL_EXPANDING_DRIVER = 615
_PRELOADED = [
    *(module for family in FAMILIES for module in family.preloaded),
    "gguf",
    "tomlkit",
]


class Abandoned(Exception):
    """Whoever waited for a worker's start-up no longer wants it."""


class WorkerFailed(StudioError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def ignore(update: Update) -> None:
    """For callers that show no progress."""


def never() -> bool:
    return False


def _context(virtual: bool) -> Any:
    """CUDA cannot survive a fork. Without it, forking skips several seconds of imports."""
    os.environ["USE_HUB_KERNELS"] = "NO"  # transformers would download compiled code
    for library in ("TRANSFORMERS", "DIFFUSERS"):  # while importing; later they write to the log
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    if sys.platform == "linux" and has_expandable_segments():
        use_expandable_segments(os.environ)
    if virtual and "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload(_PRELOADED)
        return multiprocessing.get_context("forkserver")
    return multiprocessing.get_context("spawn")


def has_expandable_segments() -> bool:
    """Under WSL, older drivers fail with them on some cards."""
    if system.name() != "wsl":
        return True
    return builds.major(monitor.driver_version() or "0") >= _WSL_EXPANDING_DRIVER


def use_expandable_segments(environment: MutableMapping[str, str]) -> None:
    """They remove most of the allocator's fragmentation. The user's own options stay."""
    names = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"  # torch reads the first that is set
    name = next((name for name in names if name in environment), names[0])
    options = environment.get(name, "")
    if "expandable_segments" not in options:
        environment[name] = f"{options},expandable_segments:True".lstrip(",")


def warm_up() -> None:
    """Start those imports now, in the background."""
    if _context(virtual=True).get_start_method() == "forkserver":
        launching.fork_server()


def result_of(future: futures.Future[_Value], abandon: Callable[[], bool] = never) -> _Value:
    """It polls, since on Windows Ctrl-C cannot end a wait for a lock."""
    while not futures.wait([future], _POLL_SECONDS).done:
        if abandon():
            raise Abandoned
    return future.result()


class Workers:
    """Every rank gets each task. Any thread may run tasks."""

    def __init__(
        self,
        setups: Sequence[protocol.Setup],
        hang_seconds: float,
        *,
        virtual: bool = False,
        abandon: Callable[[], bool] = never,
    ) -> None:
        context = _context(virtual)
        if context.get_start_method() == "forkserver":
            result_of(launching.fork_server(), abandon)
        self.reports: list[Report | None] = [None] * len(setups)
        self.dead = False
        self._has_ranks = len(setups) > 1 or (
            isinstance(setups[0], protocol.Load) and setups[0].plan.in_threads
        )
        self._lost_rank: int | None = None  # the first to end by itself
        self._exit_code: int | None = None  # that rank's
        self._hang_seconds = hang_seconds
        self._heard = 0.0  # of any task, since one may be waiting for another
        self._ids = itertools.count(SETUP + 1)
        self._mailboxes: dict[int, queue.SimpleQueue[Any]] = {SETUP: queue.SimpleQueue()}
        self._outboxes: list[queue.SimpleQueue[Any]] = []
        self._processes: list[Any] = []
        self._connections: list[Any] = []
        self._threads: list[threading.Thread] = []
        self._lock, self._closing = threading.Lock(), threading.Lock()
        try:
            for rank, setup in enumerate(setups):
                self._spawn(context, rank, setup)
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def started(
        self, update: Callable[[Update], None] = ignore, abandon: Callable[[], bool] = never
    ) -> list[Any]:
        """Wait for start-up, and return each rank's answer."""

        def check() -> None:
            if abandon():
                raise Abandoned

        try:
            return self._answers(SETUP, update, check) or []
        except BaseException:
            self.close()
            raise

    def run(
        self,
        task: object,
        update: Callable[[Update], None] = ignore,
        stop: Callable[[], bool] = never,
    ) -> list[Any] | None:
        """Each rank's answer, or None if the task was stopped."""
        with self._lock:
            task_id = next(self._ids)
            self._mailboxes[task_id] = queue.SimpleQueue()
            self._send(task_id, task)
        asked = False

        def check() -> None:
            nonlocal asked
            if not asked and stop():
                asked = True
                self._send(task_id, Stop())

        return self._answers(task_id, update, check)

    def tell(self, share: Share) -> None:
        """It takes effect before any task that is sent later."""
        self._send(SETUP, share)

    def close(self) -> None:
        """Returns once the processes are gone, and with them all of their memory."""
        self.dead = True
        with self._closing:
            for process in self._processes:
                process.kill()
            for outbox in self._outboxes:
                outbox.put(None)
            for finishing in (*self._processes, *self._threads):
                finishing.join()
            if self._processes and self._lost_rank is not None:
                self._exit_code = self._processes[self._lost_rank].exitcode
            for resource in (*self._processes, *self._connections):
                resource.close()
            self._processes, self._connections, self._threads = [], [], []
            self.reports = [None] * len(self.reports)
        remove_abandoned_parts()  # a process that is killed cannot remove its own

    def _spawn(self, context: Any, rank: int, setup: protocol.Setup) -> None:
        ours, theirs = context.Pipe()
        self._connections.append(ours)
        process = context.Process(target=entry.work, args=(theirs, setup), daemon=True)
        with theirs:
            launching.start(context, process)
        self._processes.append(process)
        self._outboxes.append(outbox := queue.SimpleQueue[Any]())
        # Writing has its own thread, since a hung worker would block it.
        for target, args in (
            (self._read, (rank, ours, process.sentinel)),
            (self._write, (outbox, ours)),
        ):
            self._threads.append(threading.Thread(target=target, args=args, daemon=True))
            self._threads[-1].start()

    def _send(self, task_id: int, message: object) -> None:
        for outbox in self._outboxes:
            outbox.put((task_id, message))

    def _write(self, outbox: queue.SimpleQueue[Any], connection: Any) -> None:
        with contextlib.suppress(OSError):
            for item in iter(outbox.get, None):
                connection.send(item)

    def _read(self, rank: int, connection: Any, ended: int) -> None:
        with contextlib.suppress(EOFError, OSError):
            # On Windows, the pipe of a worker that ends before it has taken its end stays open.
            while connection in multiprocessing.connection.wait([connection, ended]):
                task_id, message = connection.recv()
                if isinstance(message, Report):
                    self.reports[rank] = message
                elif mailbox := self._mailboxes.get(task_id):
                    self._heard = time.monotonic()
                    mailbox.put((rank, message))
        if not self.dead:
            self._lost_rank = rank
        self.dead, self.reports[rank] = True, None

    def _answers(
        self, task_id: int, update: Callable[[Update], None], check: Callable[[], None]
    ) -> list[Any] | None:
        outcomes: dict[int, Outcome] = {}
        linking: dict[int, bool] = {}  # by rank, once it has been heard: whether it is in the test
        heard = time.monotonic()
        try:
            while len(outcomes) < len(self.reports):
                check()
                dead = self.dead  # read first, so that a worker's last messages are still delivered
                try:
                    rank, message = self._mailboxes[task_id].get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    self._check_alive(dead, time.monotonic() - max(heard, self._heard), linking)
                    continue
                heard = time.monotonic()
                if isinstance(message, Failure):
                    raise WorkerFailed(self._first_cause(task_id, message))
                linking[rank] = isinstance(message, Progress) and message.stage == protocol.LINKING
                if isinstance(message, (Result, Stopped)):
                    outcomes[rank] = message
                elif rank == 0:
                    update(message)
        except WorkerFailed as error:
            # The other ranks would wait for the failed one, or pair up with its next task.
            if error.failure.kind == "fault" or self._has_ranks:
                self.close()
            if error.failure.kind == "input":
                raise BadInput(str(error)) from None
            raise
        finally:
            del self._mailboxes[task_id]
        answers = [outcomes[rank] for rank in sorted(outcomes)]
        if any(isinstance(answer, Stopped) for answer in answers):
            return None
        return [answer.value for answer in answers if isinstance(answer, Result)]

    def _first_cause(self, task_id: int, failure: Failure) -> Failure:
        """If a rank dies or runs out of memory, another's broken connection may be heard first."""
        if len(self.reports) == 1 or failure.kind not in ("fault", "collectives"):
            return failure
        deadline = time.monotonic() + _OTHER_RANKS_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                _, other = self._mailboxes[task_id].get(timeout=_POLL_SECONDS)
                if isinstance(other, Failure) and other.kind == "memory":
                    return other
            if self._lost_rank is not None:
                return self._loss(failure if failure.kind == "collectives" else None)
        return failure

    def _loss(self, failed_test: Failure | None) -> Failure:
        """NCCL aborts over a broken link, so a crash in the self-test is that test's failure."""
        self.close()
        code = self._exit_code or 0
        cause = ". The log that `doctor` names may say why"
        if code == -9:  # SIGKILL
            cause = ": it was killed, perhaps for lack of host memory"
        elif failed_test:
            return failed_test
        elif code < 0:
            cause = f" ({signal.strsignal(-code)}){cause}"
        return Failure(
            f"A worker process ended unexpectedly{cause}. Try again: a new one will start.",
            is_loss=True,
        )

    def _check_alive(self, dead: bool, silent_seconds: float, linking: Mapping[int, bool]) -> None:
        ranks, in_test = len(self.reports), any(linking.values())
        if dead:
            crash = Failure("one crashed; the log that `doctor` names may say why", "collectives")
            raise WorkerFailed(self._loss(crash if in_test else None))
        test_seconds = min(ranks * _LINK_TEST_SECONDS, self._hang_seconds)
        if in_test and len(linking) == ranks and silent_seconds > test_seconds:
            raise WorkerFailed(
                Failure("the GPUs did not answer each other", "collectives", is_loss=True)
            )
        if silent_seconds > self._hang_seconds:
            raise WorkerFailed(
                Failure(
                    f"The worker made no progress for {self._hang_seconds:.0f} s and was ended. "
                    "Try again; if the work really takes so long, raise --hang-seconds.",
                    is_loss=True,
                )
            )


def ask_once(
    setup: protocol.Setup,
    hang_seconds: float,
    update: Callable[[Update], None] = ignore,
    abandon: Callable[[], bool] = never,
    *,
    virtual: bool = False,
) -> Any:
    """Start a worker for its start-up's answer alone."""
    group = Workers([setup], hang_seconds, virtual=virtual, abandon=abandon)
    with contextlib.closing(group):
        return group.started(update, abandon)[0]
