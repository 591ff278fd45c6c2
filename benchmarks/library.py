"""Start-up and the page's size with 5,000 LoRAs, beside an empty folder's."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from shardstudio.checkpoints.library import Library
from shardstudio.settings import Settings

PORT = 7879
LORAS, LAYERS, ROUNDS = 5000, 300, 3


def write_loras(folder: Path) -> None:
    """With no data, and about as many layers as kohya's Flux LoRAs have."""
    header, end = {}, 0
    for layer in range(LAYERS):
        name = f"lora_unet_double_blocks_{layer % 19}_img_mlp_{layer // 19}"
        for half, shape in (("down", [16, 3072]), ("up", [3072, 16])):
            start, end = end, end + 2 * 16 * 3072
            entry = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
            header[f"{name}.lora_{half}.weight"] = entry
    text = json.dumps(header).encode()
    folder.mkdir()
    for number in range(LORAS):
        with (folder / f"style-{number}.safetensors").open("wb") as file:
            file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)


def start_up(models: Path, cache: Path) -> tuple[float, int]:
    """Seconds until the page has been served, and its bytes."""
    command = [sys.executable, str(Path(__file__).parents[1] / "app.py"), "--demo"]
    command += ["--port", str(PORT), "--data-dir", str(cache / "data"), "--models-dir", str(models)]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout and "Shard Studio is at" in server.stdout.readline()
            page = httpx.get(f"http://127.0.0.1:{PORT}/", timeout=60).raise_for_status()
            return time.perf_counter() - start, len(page.content)
        finally:
            server.terminate()


def report(title: str, runs: list[tuple[float, int]]) -> None:
    seconds, sizes = zip(*runs, strict=True)
    print(f"{title:<28}{statistics.median(seconds):5.1f} s{max(sizes) / 1e3:7.0f} kB", flush=True)


def read_all(models: Path, cache: Path) -> float:
    """Seconds to read every header. What it finds is kept in ``cache``."""
    os.environ["XDG_CACHE_HOME"] = str(cache)
    start = time.perf_counter()
    library = Library(Settings(models_dir=(models,)))
    library.read_all()
    assert len(library.own) == LORAS
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        empty, full = root / "empty", root / "full"
        empty.mkdir()
        write_loras(full)
        report("Empty folder", [start_up(empty, root / f"a{n}") for n in range(ROUNDS)])
        report("LoRAs, the first time", [start_up(full, root / f"b{n}") for n in range(ROUNDS)])
        print(f"Reading every header takes {read_all(full, root / 'c'):.0f} s")
        report("LoRAs, once they are known", [start_up(full, root / "c") for _ in range(ROUNDS)])


if __name__ == "__main__":
    main()
