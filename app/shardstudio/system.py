"""Which operating system this is, and how a command is typed and stopped in it."""

import platform
import re
import shlex
import signal
import sys
import sysconfig
from pathlib import Path, PurePath, PureWindowsPath
from typing import Literal

System = Literal["linux", "windows", "wsl"]
# Ctrl-C, and on Windows Ctrl-Break. They reach every process of the console.
KEYBOARD_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGBREAK")]


def name() -> System:
    if sys.platform == "win32":
        return "windows"
    return "wsl" if "microsoft" in platform.release().lower() else "linux"


def program_text(program: PurePath, folder: PurePath) -> str:
    """What runs it from ``folder``: on Windows, in both cmd and PowerShell."""
    is_inside = program.is_relative_to(folder)
    path = program.relative_to(folder) if is_inside else program
    if not isinstance(path, PureWindowsPath):
        return shlex.quote(str(path))
    text = f".\\{path}" if is_inside else str(path)
    # PowerShell runs a quoted path only after &, which cmd refuses.
    return text if re.fullmatch(r"[\w.:\\-]+", text) else f'cmd /c call "{text}"'


def python_text() -> str:
    """This interpreter, whose environment need not be activated."""
    return program_text(Path(sys.executable), Path.cwd())


def tool_text(name: str) -> str:
    """One of this environment's programs. Visitors may read it, so it names no outer folder."""
    if Path(sys.prefix).parent != Path.cwd():
        return name
    return program_text(Path(sysconfig.get_path("scripts"), name), Path.cwd())
