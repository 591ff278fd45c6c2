"""Delete: removes a picture, with all that no other picture, job or open form needs."""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from app.batches.slots import with_slots
from app.errors import StudioError
from app.imaging.painting import mask_files_in
from app.store import indexing
from app.store.database import Database
from app.store.history import History
from app.store.inputs import Inputs, digest_of
from app.store.jobs import Jobs
from app.store.specs import Spec
from app.store.thumbnails import Thumbnails

_log = logging.getLogger(__name__)
_Item = TypeVar("_Item")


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
        # them that a form has.
        self._unwanted: dict[str, set[str]] = defaultdict(set)
        self._in_forms: dict[str, set[str]] = defaultdict(set)
        for mark in marks.glob("*/*"):  # a form outlasts a restart
            self._unwanted[mark.parent.name].add(mark.name)
            self._in_forms[mark.parent.name].add(mark.name)
        self._lock = threading.Lock()

    def delete(self, visitor: str, name: str, in_form: Collection[str] = ()) -> bool:
        """Whether an input stays only because it is among the digests ``in_form``."""
        with self._lock:
            path = self._history.path(visitor, name)
            digests = set(indexing.input_digests(path))
            with contextlib.suppress(OSError):
                digests.add(digest_of(path))  # it may have been sent to a tab
            self.remove_copies(visitor, [path])
            self._history.delete(visitor, name)
            for job in self._jobs.mark_deleted(visitor, name):
                digests |= self._trim(job)
            digests = self._with_mask_files(visitor, digests)
            self._unwanted[visitor] |= digests
            self._in_forms[visitor] -= digests
            self._in_forms[visitor] |= digests.intersection(in_form)
            self._remove_inputs(visitor)
            self._database.purge()
            return bool(digests & self._unwanted[visitor] & self._in_forms[visitor])

    def left_the_form(self, visitor: str, digests: Iterable[str]) -> None:
        if spared := self._in_forms.get(visitor, set()).intersection(digests):
            with self._lock:
                self._in_forms[visitor] -= spared
                self._remove_inputs(visitor)

    def forms_emptied(self, visitor: str) -> None:
        self.left_the_form(visitor, self._in_forms.get(visitor, set()).copy())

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
        for digest in unwanted - self._in_forms[visitor]:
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
    request = replace(batch.request, prompts=_keeping(batch.request.prompts, prompts))
    if kept_sources := _keeping(batch.sources, sources):
        request = with_slots(request, kept_sources[0])
    batch = replace(batch, request=request, sources=kept_sources)
    return replace(spec, batch=batch, loras=_keeping(spec.loras, prompts))


def _keeping(items: Sequence[_Item], used: Collection[int]) -> tuple[_Item, ...]:
    return tuple(items[index if index in used else min(used)] for index in range(len(items)))
