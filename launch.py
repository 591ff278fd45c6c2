# /// script
# requires-python = ">=3.11"
# ///
"""Installs the app into .venv, with a torch that fits the GPUs, and runs it.

uv run launch.py [the app's arguments]
uv run launch.py test [pytest's arguments]
"""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
_QUERY = "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"
_RUNTIME = "https://aka.ms/vs/17/release/vc_redist.x64.exe"
_TESTS = "-m", "pytest", "-n", "2", "--dist", "loadgroup", "-m", "not slow"


def torch_arguments() -> list[str]:
    """uv's own `auto` looks at the driver alone, and may take a build that an older card lacks."""
    from shardstudio.machine.builds import best_wheel

    if not (program := shutil.which("nvidia-smi")):
        return []
    answer = subprocess.run([program, *_QUERY], capture_output=True, text=True, errors="replace")
    if not (cards := re.findall(r"^([\d.]+), (\d+)\.(\d+)$", answer.stdout, re.MULTILINE)):
        return []  # the app says what is wrong with the driver
    tag = best_wheel(cards[0][0], [(int(major), int(minor)) for _, major, minor in cards]).tag
    pins = (ROOT / "requirements.txt").read_text("utf-8").split()
    (pin,) = (pin for pin in pins if pin.startswith("torch=="))
    return [f"{pin}+{tag}", "--torch-backend", tag]


def install(package: str) -> None:
    """It takes a moment, and needs no connection, once all is there."""
    if not (uv := os.environ.get("UV") or shutil.which("uv")):
        sys.exit("This needs uv, from https://docs.astral.sh/uv/. Then run: uv run launch.py")
    adding = [uv, "pip", "install", "--python", str(PYTHON)]
    commands = [
        [*adding, "-r", "-", *torch_arguments()],
        [*adding, "--no-deps", "-r", "requirements-no-deps.txt"],
    ]
    if not PYTHON.exists():  # with pip, which the app's remedies name
        commands.insert(0, [uv, "venv", "--python", "3.11", "--seed", ".venv"])
    # Named as an argument, the project would be built and resolved anew at each start.
    wanted = f"-e {package}\n{(ROOT / 'requirements.txt').read_text('utf-8')}"
    for command in commands:
        if subprocess.run(command, cwd=ROOT, input=wanted, text=True).returncode:
            sys.exit("The installation failed, as uv says above. Run this again to go on with it.")


def run_on_windows(command: list[str]) -> int:
    try:
        ctypes.CDLL("msvcp140.dll")
    except OSError:
        sys.exit(
            f"torch needs Microsoft's Visual C++ runtime. Install {_RUNTIME}, and start again."
        )
    for name in ("SIGINT", "SIGBREAK"):  # they reach the app too, which then ends
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    return subprocess.call(command)


def main(arguments: list[str]) -> None:
    sys.path.insert(0, str(ROOT / "app"))
    if arguments[:1] == ["test"]:
        install(".[dev]")
        os.chdir(ROOT)
        command = [str(PYTHON), *_TESTS, *arguments[1:]]
    else:
        install(".")
        command = [str(PYTHON), str(ROOT / "app.py"), *arguments]
    if sys.platform == "win32":
        sys.exit(run_on_windows(command))
    os.execv(PYTHON, command)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
