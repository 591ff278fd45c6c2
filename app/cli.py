"""Arguments, then Settings, then a command. Bad input exits 2 with one message."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from app import __version__, settings
from app.commands.request_flags import add_tasks
from app.errors import BadInput, StudioError

_COMMANDS = {
    "serve": "open the page (the default)",
    "generate": "make pictures",
    "plan": "say whether a model fits, and how it would be placed",
    "doctor": "check the GPUs, and print a report",
    "bench": "time the strategies against stock diffusers",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def _settings_flags(parser: argparse.ArgumentParser, serving: bool) -> None:
    group = parser.add_argument_group("settings (also SHARD_NAME in the environment)")
    for name, option in settings.OPTIONS.items():
        if serving or not option.serve_only:
            kind: dict[str, Any] = (
                {"metavar": option.form} if option.form else {"action": "store_const", "const": "1"}
            )
            # Suppressed, so that a flag may stand before the command as well as after it.
            group.add_argument(
                f"--{name.replace('_', '-')}", help=option.help, default=argparse.SUPPRESS, **kind
            )


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="shardstudio",
        description="Flux ControlNet and SDXL inpainting, sharded over your GPUs.",
    )
    root.add_argument("--version", action="version", version=__version__)
    _settings_flags(root, serving=True)
    commands = root.add_subparsers(dest="command")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        _settings_flags(command, serving=name == "serve")
        if name == "bench":
            sizes = command.add_mutually_exclusive_group()
            sizes.add_argument(
                "--full-size",
                action="store_true",
                help="the real architectures (the default on GPUs)",
            )
            sizes.add_argument(
                "--small", action="store_true", help="a small model (the default without GPUs)"
            )
            command.add_argument("--runs", metavar="N", type=int, default=5)
            command.add_argument("--only", metavar="NAME,...", help="the rows to run")
            command.add_argument(
                "--out", metavar="FILE", type=Path, default=Path("outputs/bench.json")
            )
        if name not in ("generate", "plan"):
            continue
        for leaf in add_tasks(command, name):
            _settings_flags(leaf, serving=False)
    return root


def main(arguments: Sequence[str] | None = None) -> int:
    # Either one removes temporary files. A shell's background job starts with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        options = parser().parse_args(arguments)
        chosen = settings.load(vars(options))
        if options.command in (None, "serve"):
            from components.server import serve

            return serve(chosen)
        return importlib.import_module(f"app.commands.{options.command}").run(options, chosen)
    except StudioError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        return 130
