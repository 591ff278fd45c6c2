"""The CPU time that History takes with 20,000 pictures. docs/speed.md has the figures."""

import contextlib
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image, PngImagePlugin

from shardstudio.store import OWNER, Store
from shardstudio.store.history import Query

PICTURES, PAGE = 20_000, 25
_RECORD = '{{"version": 1, "pipeline": "{}", "model": "model-{}", "prompt": "{}"}}'


def fill(folder: Path) -> None:
    """Tiny pictures, with prompts of 60 words."""
    draw, image = random.Random(0), Image.new("RGB", (8, 8))
    words = [f"word{number}" for number in range(5000)]
    for number in range(PICTURES):
        info, task = PngImagePlugin.PngInfo(), draw.choice(["flux", "inpaint", "edit"])
        prompt = " ".join(draw.choices(words, k=60))
        info.add_text("shardstudio", _RECORD.format(task, number % 7, prompt))
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(1.7e9 + 60 * number))
        image.save(folder / f"{stamp}-{task}-000-{number}.png", pnginfo=info)


def timed(name: str, work: Callable[[], object]) -> None:
    start = time.process_time()
    work()
    print(f"{name}: {1000 * (time.process_time() - start):.0f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        fill(Path(name))
        with contextlib.closing(Store.open(Path(name))) as store:
            timed("Building the index", lambda: store.history.read_folder(OWNER))
        with contextlib.ExitStack() as stack:
            start = time.process_time()
            history = stack.enter_context(contextlib.closing(Store.open(Path(name)))).history
            print(f"Opening and checking the store: {1000 * (time.process_time() - start):.0f} ms")
            timed("Looking for changed files", lambda: history.read_folder(OWNER))
            oldest = history.page(OWNER, Query(), None, PICTURES).pictures[-PAGE].key
            for label, query, first in (
                ("The first page", Query(), None),
                ("The last page", Query(), oldest),
                ("A task and a model", Query(task="edit", model="model-3"), None),
                ("A search for two words", Query("word12 word4999"), None),
                ("A search that finds nothing", Query("nothing"), None),
            ):
                timed(
                    label,
                    lambda q=query, f=first: (
                        history.page(OWNER, q, f, PAGE),
                        history.models(OWNER),
                    ),  # type: ignore[misc]
                )


if __name__ == "__main__":
    main()
