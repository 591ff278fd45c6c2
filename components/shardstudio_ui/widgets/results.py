"""A tab's viewer: its latest pictures in a strip, one of them large, and the live preview."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from shardstudio.imaging.io.views import SCREEN_SIDE
from shardstudio.requests.batches import Batch
from shardstudio.requests.tasks import DrawRequest, EditRequest, InpaintRequest
from shardstudio.requests.upscale import UpscaleRequest
from shardstudio.store.jobs import Result
from shardstudio_ui.server.routes import address
from shardstudio_ui.studio import Studio
from shardstudio_ui.widgets import widget
from shardstudio_ui.widgets.live import Part

# A request's own picture, and the margins round it in a result; or None, if it was cropped to fit.
Before = tuple[Path, tuple[int, int, int, int] | None]
_MOST_SHOWN = 64  # History has them all
_CAPTION_LENGTH = 300
SENDS = {
    EditRequest.kind: "Edit this",
    InpaintRequest.kind: "Inpaint this",
    DrawRequest.kind: "Steer with this",
    UpscaleRequest.kind: "Upscale",
}


class Shown(NamedTuple):
    """Whose pictures a tab shows, and what changes when those do."""

    jobs: tuple[tuple[str, float], ...] = ()  # each with the time of its latest, newest first
    asked: tuple[str, float] | None = None  # the job that was picked in the queue, and when
    deleted: int = 0


class Results:
    def __init__(
        self,
        studio: Studio,
        kind: str,
        before: Callable[[Any], Before | None] | None = None,
        **settings: Any,
    ) -> None:
        """With ``before``, a slider compares each result with the picture that it came from.

        The viewer's ``click`` names a task and the picture to send there.
        """
        self._studio, self._before = studio, before
        settings |= {"sends": SENDS, "screenSide": SCREEN_SIDE}
        self.viewer = widget("viewer", f"{kind}-result", **settings)

    def part(self, shown: Shown, visitor: str) -> Part:
        return Part(self.viewer, (shown, visitor), lambda: self._value(shown, visitor))

    def _value(self, shown: Shown, visitor: str) -> str:
        latest = (p for job, _ in shown.jobs for p in self._pictures_of(job, visitor))
        pictures = list(islice(latest, _MOST_SHOWN))
        if shown.asked and all(picture["job"] != shown.asked[0] for picture in pictures):
            pictures += islice(self._pictures_of(shown.asked[0], visitor), _MOST_SHOWN)
        return json.dumps({"pictures": pictures[::-1], **shown._asdict()})

    def _pictures_of(self, job: str, visitor: str) -> Iterator[dict[str, Any]]:
        """Newest first."""
        store = self._studio.engine.store
        if store.jobs.find(job) is None:  # Delete has removed it with its last picture
            return
        batch, folder = store.jobs.spec(job).batch, store.history.folder(visitor)
        for result in reversed(store.jobs.results(job)):
            try:
                version = (folder / result.name).stat().st_mtime_ns
            except OSError:  # it was deleted
                continue
            yield {
                "job": job,
                "name": result.name,
                "seed": result.seed,
                "source": address("picture", result.name, version),
                "thumbnail": address("thumbnail", result.name, version),
                "before": self._before_of(batch, result),
                **_captions(batch, result),
            }

    def _before_of(self, batch: Batch, result: Result) -> dict[str, Any] | None:
        if self._before is None or result.seed is None:
            return None
        before = self._before(batch.variant(batch.position(result.picture).variant))
        return {"digest": before[0].parent.name, "margins": before[1]} if before else None


def _captions(batch: Batch, result: Result) -> dict[str, str]:
    if result.seed is None:
        return {"prompt": "Grid", "details": ""}
    prompt = batch.request.prompts[batch.position(result.picture).prompt][:_CAPTION_LENGTH]
    details = ", ".join([f"Seed {result.seed}", *batch.labels(result.picture)])
    return {"prompt": prompt, "details": details}
