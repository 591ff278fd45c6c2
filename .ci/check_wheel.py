"""Builds the wheel, installs it in a new environment, and uses it from outside the checkout.

The new environment borrows this one's dependencies, which saves installing torch again.
"""

import os
import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The one complaint that is meant: see requirements-no-deps.txt.
LEFT_OUT = r"spandrel \S+ requires torchvision, which is not installed\.\n"
# It can import none of what only the app needs.
SHARDED = """
import os, sys
for name in ("gradio", "cv2", "pillow_heif", "scipy", "tomlkit", "peft"):
    sys.modules[name] = None
os.environ["SHARD_VIRTUAL_GPUS"] = "2"
import shardstudio
sys.path.append(sys.argv[1])
from tests import tiny
pipe = shardstudio.shard(tiny.inpaint(), strategy="guidance", size=(32, 32))
pipe("a cat", image=tiny.picture(), mask_image=tiny.mask(), num_inference_steps=2)
"""


def check(folder: Path) -> None:
    def run(*command: object) -> str:
        return subprocess.check_output([str(part) for part in command], cwd=folder, text=True)

    python, program = folder / "env/bin/python", folder / "env/bin/shardstudio"
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", "env")  # its setuptools is too old for torch
    packages = next(folder.glob("env/lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", *folder.glob("*.whl"))
    verdict = subprocess.run([python, "-m", "pip", "check"], stdout=subprocess.PIPE, text=True)
    assert not verdict.returncode or re.fullmatch(LEFT_OUT, verdict.stdout), verdict.stdout
    installed = {path.name for path in packages.iterdir() if path.is_dir() and not path.suffix}
    assert installed == {"shardstudio", "shardstudio_ui"}, installed
    assert len(list(packages.rglob("accelerate_hooks.py"))) == 1, "routing is there twice"

    (folder / "app.py").write_text("raise SystemExit('this is the user\\'s own app.py')\n")
    (folder / "script.py").write_text("from shardstudio import placement, route, unroute\n")
    run(python, "script.py")
    (folder / "sharded.py").write_text(SHARDED)
    assert "Shard Studio: guidance on GPUs 0 and 1" in run(python, "sharded.py", ROOT)
    picture = run(program, "generate", "flux", "--demo", "--prompt", "a red circle").strip()
    assert (folder / picture).read_bytes().startswith(b"\x89PNG")

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen([program, "--demo", "--port", str(port)], cwd=folder) as server:
        try:
            assert b"Shard Studio" in _page(f"http://127.0.0.1:{port}/")
        finally:
            server.terminate()


def _page(address: str) -> bytes:
    for _ in range(120):
        try:
            return urllib.request.urlopen(address).read()
        except OSError:
            time.sleep(0.5)
    raise TimeoutError(address)


if __name__ == "__main__":
    os.environ.pop("PYTHONPATH", None)  # make names the checkout there
    with tempfile.TemporaryDirectory() as name:
        check(Path(name))
    print("The wheel installs, shards a script's pipeline, generates and serves.")
