"""Host memory for enlarging, cutting, joining and saving. docs/upscaling.md has the figures."""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

from shardstudio.imaging.io.writing import write_draft
from shardstudio.imaging.tiles import TileFolder, cut_with_lanczos
from shardstudio.requests.tiling import Tiling
from shardstudio.settings import ASSETS


def measure(side: int) -> tuple[int, float]:
    """The growth of this process's peak in MiB, and the seconds without the tiles' own."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory() as path:
        photo, folder = Path(path, "photo.png"), Path(path, "tiles")
        with Image.open(ASSETS / "examples/house.png") as house:
            house.resize((side // 4, side // 4)).save(photo)
        tiles, start = TileFolder(folder, Tiling.for_model((side, side), 1024, 16)), time.time()
        cut_with_lanczos(photo, tiles)
        write_draft(tiles.joined(), Path(path, "result.png"), None)
        seconds = time.time() - start
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024, seconds


if __name__ == "__main__":
    sides = 2048, 4096, 8192
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for side, (mebibytes, seconds) in zip(sides, pool.map(measure, sides), strict=True):
            print(f"{side} pixels a side: {mebibytes} MiB, {seconds:.1f} s")
