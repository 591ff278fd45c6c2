"""What an installation needs, and the notebook that installs from a repository."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
# It runs in the notebook's own globals, as a kernel would run the cells.
KERNEL = """
import json, sys, urllib.request
first, *others, last = json.loads(sys.stdin.read())
for cell in (first, sys.argv[1], *others, last):
    exec(cell)
try:
    assert b"Shard Studio" in urllib.request.urlopen(f"http://127.0.0.1:{PAGE[-1]}").read()
finally:
    server.terminate()
print("Imported from", shardstudio.__file__)
"""


def test_the_tested_versions_are_those_of_scripts_and_the_app_together():
    lines = (ROOT / "requirements.txt").read_text("utf-8").split()
    pins = {canonicalize_name(name): pin for name, pin in (line.split("==") for line in lines)}
    _, alone = (ROOT / "requirements-no-deps.txt").read_text("utf-8").splitlines()
    pins |= [alone.split("==")]
    for_scripts = [*map(Requirement, PROJECT["dependencies"])]
    extras = PROJECT["optional-dependencies"]
    wanted = [*for_scripts, *map(Requirement, extras["app"] + extras["upscalers"])]
    assert {canonicalize_name(each.name) for each in wanted} == pins.keys()
    assert all(pins[canonicalize_name(each.name)] in each.specifier for each in wanted)
    assert not [each for each in for_scripts if each.name == "gradio" or "==" in str(each)]


def test_without_the_extra_the_command_names_it(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "shardstudio_ui.serving", raising=False)
    monkeypatch.setitem(sys.modules, "gradio", None)
    code, _, error = cli("--demo")
    assert code == 1 and "needs gradio" in error and 'pip install ".[app]"' in error


@pytest.mark.slow
@pytest.mark.posix
def test_the_notebooks_cells_run_on_virtual_gpus(tmp_path, models):
    notebook = json.loads((ROOT / "notebooks/kaggle.ipynb").read_text("utf-8"))
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        page = [
            "--demo",
            "--data-dir",
            str(tmp_path / "data"),
            "--port",
            str(probe.getsockname()[1]),
        ]
    chosen = {"REPOSITORY": _repository(tmp_path / "origin"), "MODEL": str(models / "sdxl")}
    chosen |= {"VARIANT": None, "SIDE": 32, "STEPS": 2, "PAGE": page}
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"SHARD_VIRTUAL_GPUS": "2", "CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path)}
    # pip needs no connection then. It reads the second as `build_isolation = 0`.
    environment |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}

    command = [_python(tmp_path / "env"), "-c", KERNEL, f"globals().update({chosen!r})"]
    done = subprocess.run(
        command,
        input=json.dumps(cells),
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    doctor, check, drawing = done.stdout.split("Exit code: ")
    assert "Virtual GPU" in doctor and check.startswith("0") and "There is no GPU 0" in check
    assert "stages on GPU 0," in drawing and "guidance on GPUs 0 and 1" in drawing
    assert float(drawing.split("differ by ")[1].split()[0]) < 1
    assert f"Imported from {tmp_path}/env/" in drawing


def _repository(folder):
    """Of this checkout as it is, with what is not committed."""
    ignored = shutil.ignore_patterns("__pycache__")
    for name in ("app", "components", "assets", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Test"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder.as_uri()


def _python(folder):
    """Of a new environment that borrows this one's libraries."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"
