"""launch.py, beside stand-ins for uv and nvidia-smi."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.posix  # the stand-ins are shell scripts
ROOT = Path(__file__).parents[1]
PYTHON, NO_DEPS = ".venv/bin/python", "requirements-no-deps.txt"


@pytest.fixture
def launch(tmp_path):
    """Returns the exit code, and each command that was run."""
    for name in ("launch.py", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "app").symlink_to(ROOT / "app")

    def program(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def run(*arguments, cards=None, uv_code=0):
        program("python", 'echo python "$@"; exit 7')
        makes = f"/bin/mkdir -p .venv/bin; /bin/cp python {PYTHON}"
        reads = "read wanted; /bin/cat > pins"
        program("uv", f'{reads}; echo uv "$@" "<$wanted"; {makes}; exit {uv_code}')
        if cards:
            program("nvidia-smi", f"printf '{cards}'")
        command = [sys.executable, "-S", tmp_path / "launch.py", *arguments]  # without packages
        done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
        return done.returncode, done.stdout.replace(f"{tmp_path}/", "").splitlines()

    return run


def test_the_environment_is_made_once_and_the_app_gets_the_arguments(launch, tmp_path):
    each_time = [f"uv pip install --python {PYTHON} -r - <-e .", "python app.py doctor"]
    each_time.insert(1, f"uv pip install --python {PYTHON} --no-deps -r {NO_DEPS} <-e .")
    assert launch("doctor") == (7, ["uv venv --python 3.11 --seed .venv <-e .", *each_time])
    assert launch("doctor") == (7, each_time)
    assert (tmp_path / "pins").read_text() == (ROOT / "requirements.txt").read_text()


@pytest.mark.parametrize(
    ("cards", "ending"),
    [
        (r"591.44, 8.6\n591.44, 12.0\n", "torch==2.13.0+cu130 --torch-backend cu130"),
        (r"566.36, 8.9\n", "torch==2.13.0+cu126 --torch-backend cu126"),
        (r"580.65.06, 8.6\n580.65.06, 6.1\n", "torch==2.13.0+cu126 --torch-backend cu126"),
        ("NVIDIA-SMI has failed", "-r -"),
    ],
)
def test_the_torch_fits_the_driver_and_the_cards(launch, cards, ending):
    assert launch(cards=cards)[1][1].endswith(f"{ending} <-e .")


def test_the_tests_get_their_tools(launch):
    _, (_, installing, _, testing) = launch("test", "-x")
    assert installing.endswith("-e .[dev]")
    assert testing == "python -m pytest -n 2 --dist loadgroup -m not slow -x"


def test_nothing_runs_after_a_failed_installation(launch):
    assert launch(uv_code=1) == (1, ["uv venv --python 3.11 --seed .venv <-e ."])
