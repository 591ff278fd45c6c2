"""Twenty visitors keep the queue full, while workers and the server itself are killed.

Half of them use OpenAI's routes. It starts its own server on loopback, and exits 1 if a picture or
a bound is missed. docs/sharing.md has the figures.
"""

import contextlib
import functools
import io
import json
import random
import re
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
from PIL import Image, ImageOps

from benchmarks.server import Server
from benchmarks.visitor import Refused, Visitor
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.settings import ASSETS

VISITORS, JOBS, WORKER_KILLS, SERVER_KILLS = 20, 200, 10, 3
PHOTO_SHARE, CANCEL_SHARE = 0.2, 0.15
MOST_MILLISECONDS, MOST_MEGABYTES = 250, 400
EXAMPLES = ASSETS / "examples"
_NEARLY_FULL = 90  # answers are timed from this many jobs on
_LOST = httpx.TransportError, httpx.HTTPStatusError  # the server went, and its uploads with it


@dataclass
class Wish:
    visitor: Visitor
    prompt: str  # its own, which names it
    seed: int
    count: int
    is_photo: bool
    waits: bool  # a call that stays open, as clients of the first release do
    is_cancelled: bool = False
    answer: str | None = None  # the verdict on what OpenAI's route answered, if it did


class Photo(NamedTuple):
    file: Path
    mask: Path
    erased_mask: Path  # as OpenAI's API wants it: of the photo's size, and transparent


class Soak:
    def __init__(self, server: Server, folder: Path, server_kills: int) -> None:
        self.server, self._server_kills, self._random = server, server_kills, random.Random(0)
        self.visitors = server.visitors(VISITORS)
        self._photos = {v: _photo(folder / f"{n}.jpg", n) for n, v in enumerate(self.visitors)}
        self.wishes = [self._wish(number) for number in range(JOBS)]
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.kills: Counter[str] = Counter()
        self._jobs, self._over = 0, threading.Event()  # the first, as the panel last said

    def run(self) -> None:
        # New visitors could fill only half of the queue.
        for number, visitor in enumerate(self.visitors):
            visitor.call("flux_controlnet", prompt=f"first {number}", steps=1)
        with ThreadPoolExecutor(2 * VISITORS + JOBS + 1) as pool:
            pages = [pool.submit(self._watch, visitor) for visitor in self.visitors]
            killer = pool.submit(self._kill)
            try:
                for wish in self.wishes:
                    self._ask(wish, pool)
                    self._sometimes_cancel()
                while any(self._open_jobs(visitor) for visitor in self.visitors):
                    time.sleep(2)
            finally:
                self._over.set()
            for future in (killer, *pages):
                future.result()

    def _wish(self, number: int) -> Wish:
        visitor, draw = self.visitors[number % VISITORS], self._random.random
        is_photo = draw() < PHOTO_SHARE
        return Wish(visitor, f"red {number}", 10 * number, 2 - is_photo, is_photo, draw() < 0.5)

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start, is_full = time.perf_counter(), self._jobs >= _NEARLY_FULL
        yield
        if is_full:
            self.seconds[name].append(time.perf_counter() - start)

    def _watch(self, visitor: Visitor) -> None:
        """As an open page polls."""
        address, period = f"/studio/live?session_hash={uuid.uuid4().hex}", 1.0
        versions: dict[str, str] = {}
        self._over.wait(random.random())
        while not self._over.wait(period):
            with contextlib.suppress(*_LOST):
                with self._timed("panel and queue"):
                    sent = visitor.http.post(address, json={"versions": versions})
                answer = sent.raise_for_status().json()
                period = 0.4 if answer["isBusy"] else 1.0
                for part in answer["parts"]:
                    versions[part["name"]] = part["version"]
                    if part["name"] == "panel.value":
                        count = re.search(r">(\d+) jobs?<", part["value"])
                        self._jobs = int(count[1]) if count else 0

    def _ask(self, wish: Wish, pool: ThreadPoolExecutor) -> None:
        """Until the server has the job. After a kill, the client looks before it asks again."""
        send: Callable[[], Any] | None = None
        while not _patiently(lambda: self._job_of(wish)):
            try:
                send = send or self._sender(wish)
                call = pool.submit(send)
                while not (call.done() or self._job_of(wish)):
                    time.sleep(0.1)
                if call.done():
                    call.result()
            except Refused as refusal:
                assert "queue is full" in str(refusal), refusal
                time.sleep(0.5)
                with contextlib.suppress(*_LOST):
                    self._time_a_refusal(wish.visitor)
            except _LOST:
                send = None

    def _time_a_refusal(self, visitor: Visitor) -> None:
        start = time.perf_counter()
        try:
            _, job = visitor.call("flux_controlnet", prompt="spare", steps=1, wait=False)
        except Refused:
            self.seconds["refusal"].append(time.perf_counter() - start)
        else:
            self._cancel(visitor, job["id"])

    def _sender(self, wish: Wish) -> Callable[[], Any]:
        if wish.visitor.has_key:
            return functools.partial(self._ask_as_openai, wish)
        name = "sdxl_inpaint" if wish.is_photo else "flux_controlnet"
        return functools.partial(wish.visitor.call, name, **self._arguments(wish))

    def _ask_as_openai(self, wish: Wish) -> None:
        """Such a call always waits, so ``waits`` chooses the form of its answer."""
        fields: dict[str, Any] = {"prompt": wish.prompt, "seed": wish.seed, "n": wish.count}
        fields["response_format"], files = "b64_json" if wish.waits else "url", {}
        if wish.is_photo:
            photo = self._photos[wish.visitor]
            fields["feather"], files = 8, {"image": photo.file, "mask": photo.erased_mask}
        try:
            pictures = wish.visitor.images(files, **fields)
        except Refused as refusal:
            wish.answer = None if "queue is full" in str(refusal) else f"REFUSED: {refusal}"
            raise
        verdict = "answered, a photo" if wish.is_photo else "answered"
        wish.answer = self._fault_in(pictures, wish) or verdict

    def _arguments(self, wish: Wish) -> dict[str, Any]:
        upload = wish.visitor.upload
        values = {"prompt": wish.prompt, "seed": wish.seed, "count": wish.count, "wait": wish.waits}
        if wish.is_photo:
            photo, mask, _ = self._photos[wish.visitor]
            return values | {"image": upload(photo), "mask": upload(mask), "feather": 8}
        return values | {"image": upload(EXAMPLES / "shapes.png")}

    def _sometimes_cancel(self) -> None:
        if self._jobs >= _NEARLY_FULL and self._random.random() < 2 * CANCEL_SHARE:
            visitor = self._random.choice(self.visitors)
            if jobs := self._open_jobs(visitor):
                job = self._random.choice(jobs)
                for wish in self.wishes:
                    wish.is_cancelled |= wish.prompt == job["prompt"]
                _patiently(lambda: self._cancel(visitor, job["id"]))

    def _cancel(self, visitor: Visitor, job_id: str) -> None:
        """With the button of the page's list. It is refused if the job has ended."""
        with self._timed("cancel"), contextlib.suppress(Refused):
            visitor.call("queue_action", event={"action": "cancel", "subject": job_id})

    def _job_of(self, wish: Wish) -> dict[str, Any] | None:
        return next((j for j in wish.visitor.call("jobs")[0] if j["prompt"] == wish.prompt), None)

    def _open_jobs(self, visitor: Visitor) -> list[dict[str, Any]]:
        jobs = _patiently(lambda: visitor.call("jobs")[0])
        return [job for job in jobs if job["state"] in ("waiting", "running")]

    def _kill(self) -> None:
        """Evenly spread over the pictures, at any moment of their making."""
        victims = ["worker"] * WORKER_KILLS
        for number in range(self._server_kills):
            victims.insert(2 + 4 * number, "server")
        apart = 0.7 * sum(wish.count for wish in self.wishes) / len(victims)
        for number, victim in enumerate(victims, 1):
            while len(list(self.server.data.glob("visitors/*/*.png"))) < VISITORS + number * apart:
                if self._over.wait(0.5):
                    return
            time.sleep(random.random())
            if victim == "server":
                self.server.stop(kill=True)
                self._jobs = 0
                self.server.start()
            else:
                while not (workers := self.server.workers()):
                    time.sleep(0.1)
                random.choice(workers).kill()
            self.kills[victim] += 1

    def verdicts(self) -> Counter[str]:
        """Each job's pictures, both as the API hands them out and as they lie on the disk."""
        verdicts: Counter[str] = Counter()
        on_disk = defaultdict(list)
        for path in self.server.data.glob("visitors/*/*.png"):
            record = read_record(path)
            on_disk[record["prompt"]].append((path.parent.name, record["seed"]))
        for wish in self.wishes:
            [(name, _)] = on_disk[f"first {self.visitors.index(wish.visitor)}"]
            verdicts[self._verdict(wish, name, sorted(on_disk[wish.prompt]))] += 1
        verdicts["SHARED FOLDERS"] = VISITORS - len(list(self.server.data.glob("visitors/*")))
        verdicts["UNFINISHED FILES"] = len(list(self.server.data.rglob("*.part")))
        return +verdicts

    def _verdict(self, wish: Wish, name: str, on_disk: list[tuple[str, int]]) -> str:
        visitor = wish.visitor
        jobs = [job for job in visitor.call("jobs")[0] if job["prompt"] == wish.prompt]
        wanted = [(name, wish.seed + offset) for offset in range(wish.count)]
        if len(jobs) != 1 or len(set(on_disk)) < len(on_disk) or not set(on_disk) <= set(wanted):
            return "LOST, DOUBLED OR MISPLACED"
        if jobs[0]["state"] == "cancelled" and wish.is_cancelled:
            return "cancelled"
        files, job = visitor.call("job", id=jobs[0]["id"])
        if job["state"] != "done" or on_disk != wanted or len(files) != wish.count:
            return f"NOT DELIVERED: {job['status']}"
        files = [file for _, file in sorted(zip(job["numbers"], files, strict=True))]
        if fault := self._fault_in([visitor.http.get(file["url"]).content for file in files], wish):
            return fault
        if visitor.has_key:
            return wish.answer or ("kept in History" if self._server_kills else "NOT ANSWERED")
        return "delivered, a photo" if wish.is_photo else "delivered"

    def _fault_in(self, pictures: list[bytes], wish: Wish) -> str | None:
        seeds = []
        for data in pictures:
            with Image.open(io.BytesIO(data)) as picture:
                record = json.loads(picture.info["shardstudio"])
                if record["prompt"] != wish.prompt:
                    return "WRONG PICTURE"
                if wish.is_photo and not _has_the_corner_of(
                    picture, self._photos[wish.visitor].file
                ):
                    return "WRONG PHOTO"
                seeds.append(record["seed"] - wish.seed)
        return None if seeds == list(range(wish.count)) else "WRONG SEEDS"


def _patiently(call: Callable[[], Any]) -> Any:
    for _ in range(200):
        with contextlib.suppress(*_LOST):
            return call()
        time.sleep(0.5)
    raise TimeoutError("The server did not come back.")


def _photo(path: Path, seed: int) -> Photo:
    """24 megapixels with some grain, so that it costs what a photo does."""
    colours = np.random.default_rng(seed).integers(0, 256, (400, 600, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((6000, 4000), Image.Resampling.BILINEAR).save(path, quality=90)
    mask = Image.new("1", (600, 400))
    mask.paste(1, (200, 100, 400, 300))
    photo = Photo(path, path.with_suffix(".png"), path.with_suffix(".erased.png"))
    mask.save(photo.mask)
    alpha = ImageOps.invert(mask.resize((6000, 4000)).convert("L"))
    Image.merge("LA", (alpha, alpha)).save(photo.erased_mask, compress_level=1)
    return photo


def _has_the_corner_of(picture: Image.Image, photo: Path) -> bool:
    with Image.open(photo) as source:
        return source.crop((0, 0, 99, 99)).tobytes() == picture.crop((0, 0, 99, 99)).tobytes()


def _is_missed(server_kills: int) -> bool:
    with tempfile.TemporaryDirectory() as name:
        server = Server(Path(name))
        try:
            soak, start = Soak(server, Path(name), server_kills), time.monotonic()
            soak.run()
            print(f"Killed in {(time.monotonic() - start) / 60:.0f} min: {dict(soak.kills)}")
            print(f"Jobs: {dict(verdicts := soak.verdicts())}")
        finally:
            server.stop()
    is_missed = any(verdict[0].isupper() for verdict in verdicts)
    is_missed |= soak.kills != +Counter(worker=WORKER_KILLS, server=server_kills)
    for name in ("panel and queue", "cancel", "refusal"):
        seconds = soak.seconds[name]
        middle, slow = statistics.median(seconds), statistics.quantiles(seconds, n=20)[-1]
        figures = f"median {1000 * middle:.0f} ms, 95th percentile {1000 * slow:.0f} ms"
        print(f"{name}: {len(seconds)} answers, {figures}")
        is_missed |= 1000 * slow > MOST_MILLISECONDS
    print(f"Each web process at its largest, in MB: {[round(size) for size in server.megabytes]}")
    return is_missed or max(server.megabytes) > MOST_MEGABYTES


def main() -> int:
    """Also without killing the server, as that ends all waiting calls before they are answered."""
    return max(_is_missed(server_kills) for server_kills in (SERVER_KILLS, 0))


if __name__ == "__main__":
    sys.exit(main())
