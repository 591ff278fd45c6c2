"""Delete: removes a picture, with all that no other picture, job or open page needs."""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from shardstudio.errors import BadInput, StudioError
from shardstudio.imaging.masks.painting import mask_files_in
from shardstudio.requests.batches.slots import with_slots
from shardstudio.store import indexing
from shardstudio.store.database import Database
from shardstudio.store.history import History, Thumbnails
from shardstudio.store.inputs import Inputs, digest_of
from shardstudio.store.jobs import Jobs, Spec

_log = logging.getLogger(__name__)
_Item = TypeVar("_Item")
_RETURN_SECONDS = 300  # a page that seems closed may be reloading, or offline
_MOST_DIGESTS = 500_000  # of all open pages


class Kept(NamedTuple):
    """Why inputs of a deleted picture or job are still there."""

    by_page: bool
    by_job: bool


class _Page(NamedTuple):
    visitor: str
    digests: set[str]


class Eraser:
    def __init__(
        self,
        database: Database,
        jobs: Jobs,
        inputs: Inputs,
        history: History,
        thumbnails: Thumbnails,
        marks: Path,
    ) -> None:
        """``marks`` has an empty file for each input that is still to be removed."""
        self._database, self._jobs, self._inputs = database, jobs, inputs
        self._history, self._thumbnails, self._marks = history, thumbnails, marks
        # Gets a visitor and files that are about to go, for whoever has made copies of them.
        self.remove_copies: Callable[[str, Sequence[Path]], None] = lambda visitor, files: None
        # By visitor, digests of deleted pictures' inputs: those still to remove, and those of
        # them that wait for their page to come back, each with the time when it went.
        self._unwanted: dict[str, set[str]] = defaultdict(set)
        self._waiting: dict[str, dict[str, float]] = defaultdict(dict)
        for mark in marks.glob("*/*"):  # a page outlasts a restart
            self._unwanted[mark.parent.name].add(mark.name)
            self._waiting[mark.parent.name][mark.name] = time.monotonic()
        self._pages = LRUCache[str, _Page](_MOST_DIGESTS, lambda page: 1 + len(page.digests))
        self._lock = threading.Lock()

    def delete(self, visitor: str, name: str) -> Kept:
        with self._lock:
            path = self._history.path(visitor, name)
            digests = set(indexing.input_digests(path))
            with contextlib.suppress(OSError):
                digests.add(digest_of(path))  # it may have been sent to a tab
            self.remove_copies(visitor, [path])
            self._history.delete(visitor, name)
            own_jobs = self._jobs.mark_deleted(visitor, name)
            for job in own_jobs:
                digests |= self._trim(job)
            return self._erase(visitor, digests, own_jobs)

    def remove_job(self, visitor: str, job: str) -> Kept:
        """One that has ended."""
        with self._lock:
            folder = self._history.folder(visitor)
            if any((folder / result.name).is_file() for result in self._jobs.results(job)):
                raise BadInput("That job has pictures. It goes when you delete them in History.")
            return self._erase(visitor, self._trim(job), [job])

    def page_has(self, visitor: str, page: str, digests: set[str]) -> None:
        """All the inputs of an open page. They are spared until it lets them go."""
        with self._lock:
            before = self._pages.get(page, _Page(visitor, set())).digests
            self._pages[page] = _Page(visitor, digests)
            self._stop_waiting(visitor, digests)
            if (before - digests) & self._unwanted[visitor]:
                self._remove_inputs(visitor)

    def page_closed(self, page: str) -> None:
        with self._lock:
            if closed := self._pages.pop(page, None):
                spared = closed.digests & self._unwanted[closed.visitor]
                self._waiting[closed.visitor] |= dict.fromkeys(spared, time.monotonic())

    def forms_emptied(self, visitor: str) -> None:
        with self._lock:
            for name in [name for name, page in self._pages.items() if page.visitor == visitor]:
                del self._pages[name]
            self._waiting[visitor].clear()
            self._remove_inputs(visitor)

    def prune(self, after_seconds: float = _RETURN_SECONDS) -> None:
        """Removes what was spared for pages that have not come back."""
        with self._lock:
            due = time.monotonic() - after_seconds
            for visitor, waiting in self._waiting.items():
                if late := {digest for digest, since in waiting.items() if since <= due}:
                    self._stop_waiting(visitor, late)
                    self._remove_inputs(visitor)

    def job_ended(self, job: str, visitor: str) -> None:
        """An open job needs all of its spec, so its deleted pictures are seen to afterwards."""

        def finish() -> None:
            try:
                with self._lock:
                    self._unwanted[visitor] |= self._with_mask_files(visitor, self._trim(job))
                    self._remove_inputs(visitor)
                    self._database.purge()
            except StudioError as error:
                _log.warning("A deleted picture's job was not removed. %s", error)

        with contextlib.suppress(StudioError):
            if self._jobs.has_deleted(job) or self._jobs.find(job) is None:
                threading.Thread(target=finish, daemon=True).start()

    def _erase(self, visitor: str, digests: set[str], own_jobs: Collection[str]) -> Kept:
        digests = self._with_mask_files(visitor, digests)
        self._unwanted[visitor] |= digests
        self._stop_waiting(visitor, digests)
        self._remove_inputs(visitor)
        self._database.purge()
        return Kept(
            by_page=bool(digests & self._unwanted[visitor] & self._in_pages(visitor)),
            by_job=any(self._jobs.use(visitor, digest, besides=own_jobs) for digest in digests),
        )

    def _in_pages(self, visitor: str) -> set[str]:
        own = (page.digests for page in self._pages.values() if page.visitor == visitor)
        return set(self._waiting[visitor]).union(*own)

    def _stop_waiting(self, visitor: str, digests: set[str]) -> None:
        for digest in digests:
            self._waiting[visitor].pop(digest, None)

    def _trim(self, job: str) -> set[str]:
        """Takes what only its deleted pictures needed out of a job. Returns its inputs' digests."""
        if (row := self._jobs.find(job)) is None:
            return set()
        try:
            spec = self._jobs.spec(job)
        except StudioError:  # it is damaged, so nothing can use it
            self._jobs.remove(job)
            return set()
        digests = {file.parent.name for _, file in spec.batch.files()}
        if row.state == "open":
            return digests
        folder, results = self._history.folder(row.visitor), self._jobs.results(job)
        kept = {result.picture for result in results if (folder / result.name).is_file()}
        if not kept:
            self._jobs.remove(job)
            return digests
        for_retry = set(range(row.pictures)) - {result.picture for result in results}
        if (trimmed := _only_for(spec, kept | for_retry)) != spec:
            self._jobs.trim(job, trimmed)
        return digests

    def _with_mask_files(self, visitor: str, digests: set[str]) -> set[str]:
        """A job gets only the painted mask, but the files that were painted over are stored too."""
        copies = (copy for digest in digests for copy in self._inputs.copies(visitor, digest))
        return digests.union(*map(mask_files_in, copies))

    def _remove_inputs(self, visitor: str) -> None:
        unwanted = self._unwanted[visitor]
        unwanted -= {
            digest
            for digest in unwanted
            if not self._inputs.copies(visitor, digest) or self._jobs.use(visitor, digest)
        }
        if unwanted:  # this reads the settings of every picture that it has not read before
            unwanted -= indexing.all_input_digests(self._history.folder(visitor))
        for digest in unwanted - self._in_pages(visitor):
            if self._inputs.is_held(visitor, digest):
                continue
            copies = self._inputs.copies(visitor, digest)
            self.remove_copies(visitor, copies)
            for copy in copies:
                self._thumbnails.remove(copy)
            self._inputs.remove(visitor, digest)
            unwanted.remove(digest)
        with contextlib.suppress(OSError):  # they are then pruned in their time
            self._mark(self._marks / visitor, unwanted)

    def _mark(self, folder: Path, digests: set[str]) -> None:
        marked = {mark.name for mark in folder.glob("*")}
        for digest in marked - digests:
            (folder / digest).unlink()
        for digest in digests - marked:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / digest).touch()


def _only_for(spec: Spec, pictures: Collection[int]) -> Spec:
    """Prompts and sources that these pictures and grids do not use give way to ones that they do.

    So every picture keeps its number.
    """
    batch, prompts, sources = spec.batch, set(), set()
    for number in pictures:
        if number < batch.pictures:
            position = batch.position(number)
            prompts.add(position.prompt)
            sources.add(position.variant // batch.combinations)
        else:  # a grid has the settings of its first picture
            prompts.add(0)
            sources.add(number - batch.pictures)
    request = replace(batch.request, prompts=_with_unused_replaced(batch.request.prompts, prompts))
    if kept_sources := _with_unused_replaced(batch.sources, sources):
        request = with_slots(request, kept_sources[0])
    batch = replace(batch, request=request, sources=kept_sources)
    return replace(spec, batch=batch, loras=_with_unused_replaced(spec.loras, prompts))


def _with_unused_replaced(items: Sequence[_Item], used: Collection[int]) -> tuple[_Item, ...]:
    return tuple(items[index if index in used else min(used)] for index in range(len(items)))
