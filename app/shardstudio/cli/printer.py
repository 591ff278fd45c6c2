"""Shows a job's events: with a bar on a terminal, and as lines in a log."""

import contextlib
import sys
import threading
from collections.abc import Collection

from tqdm import tqdm

from shardstudio.cli.shared import say
from shardstudio.engine.wording import progress_text, timing_text
from shardstudio.errors import BadInput, StudioError
from shardstudio.events import Done, Event, Failed, Notice, Progress, Saved

_BAR = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"


class Printer:
    def __init__(self, pictures: int) -> None:
        self._pictures, self._made = pictures, 0
        self._shares: dict[int, float] = {}  # how far each picture has got
        self._last: object = None
        self._bar = None
        if sys.stderr.isatty():
            tqdm.set_lock(threading.RLock())  # its own is a semaphore, which Ctrl-C would leak
            self._bar = tqdm(total=pictures, bar_format=_BAR, dynamic_ncols=True, leave=False)

    def show(self, event: Event) -> None:
        if isinstance(event, Failed):
            raise (BadInput if event.bad_input else StudioError)(event.message)
        if isinstance(event, Saved) and event.seed is None:
            self.say(f"Grid: {event.path}")
        elif isinstance(event, Saved):
            self._made += 1
            self._advance(event.picture, 1.0, "Saved")
            with self._bar_hidden():
                print(event.path, flush=True)
        elif isinstance(event, Notice):
            self.say(f"note: {event.text}")
        elif isinstance(event, Done):
            self.close()
            say(timing_text(event))
        elif isinstance(event, Progress) and self._bar is not None:
            # The last step is not the end: the picture is still to decode and save.
            self._advance(event.picture, event.done / (event.total + 1), progress_text(event))
        elif isinstance(event, Progress):
            self._log(event)

    def count_as_made(self, numbers: Collection[int]) -> None:
        """Pictures that were there before. They take none of the bar."""
        self._made += sum(number < self._pictures for number in numbers)
        if self._bar is not None:
            self._bar.total = max(1, self._pictures - self._made)

    def say(self, text: str) -> None:
        with self._bar_hidden():
            say(text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _bar_hidden(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._bar is None else tqdm.external_write_mode()

    def _advance(self, picture: int | None, share: float, text: str) -> None:
        if (bar := self._bar) is None:
            return
        if picture is not None:
            if not self._shares:
                bar.reset()  # so that the load does not count for the time that is left
            self._shares[picture] = max(share, self._shares.get(picture, 0))
        bar.n = sum(self._shares.values())
        bar.set_description_str(f"{self._made} of {self._pictures} made. {text}")

    def _log(self, event: Progress) -> None:
        """Every step, but only each tenth of a download or a load."""
        mark = event.done if event.picture is not None else 10 * event.done // (event.total or 1)
        if (line := (event.stage, event.picture, mark, bool(event.total))) != self._last:
            self._last = line
            say(progress_text(event, self._pictures))
