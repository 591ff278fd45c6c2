"""Arguments, then Settings, then a command. Bad input exits 2 with one message.

What is slow to import is imported inside ``main``, so that an early Ctrl-C is quiet too.
"""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from shardstudio import __version__
from shardstudio.errors import BadInput, StudioError
from shardstudio.system import KEYBOARD_SIGNALS

_COMMANDS = {
    "serve": "open the page (the default)",
    "generate": "make pictures",
    "plan": "say whether a model fits, and how it would be placed",
    "models": "list what can be used for which task, and why the rest cannot",
    "doctor": "check the GPUs, and print a report",
    "bench": "time the strategies against stock diffusers",
}
_STOP_SIGNALS = (*KEYBOARD_SIGNALS, signal.SIGTERM)
_INTERRUPTED, _READER_GONE = 130, 141  # as a shell reports SIGINT and SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def _settings_flags(parser: argparse.ArgumentParser, serving: bool) -> None:
    from shardstudio.settings import OPTIONS, forms

    group = parser.add_argument_group(
        "settings (also SHARD_NAME in the environment, or name in the config file)"
    )
    for option in OPTIONS.values():
        if forms.SERVE_ONLY in option.field.metadata and not serving:
            continue
        kind: dict[str, Any] = {"metavar": option.metavar or "|".join(option.choices)}
        if option.value_type is bool:
            kind = {"action": "store_const", "const": "1"}
        if forms.REPEATS in option.field.metadata:
            # A command's parser would replace the list of the parser before it.
            kind |= {"action": "append", "dest": f"{option.name} {parser.prog}"}
        # Suppressed, so that a flag may stand before the command as well as after it.
        group.add_argument(option.flag, help=option.help, default=argparse.SUPPRESS, **kind)


def _bench_flags(parser: argparse.ArgumentParser) -> None:
    from shardstudio.checkpoints.hub.sources import local_path
    from shardstudio.cli.request_flags import add_link_flag

    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument(
        "--full-size", action="store_true", help="the real architectures (the default on GPUs)"
    )
    sizes.add_argument(
        "--small", action="store_true", help="a small model (the default without GPUs)"
    )
    sizes.add_argument(
        "--assume-gpus",
        metavar="CARDS",
        nargs="?",
        const="",
        help="simulate cards such as 2x3090, or with no value those of docs/speed.md",
    )
    add_link_flag(parser)
    parser.add_argument(
        "--runs",
        metavar="N",
        type=int,
        default=5,
        help="how often each row is timed (default: %(default)s)",
    )
    parser.add_argument(
        "--only", metavar="NAME,...", help="the rows to run, such as flux/stages (default: all)"
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        type=local_path,
        default=Path("outputs/bench.json"),
        help="where to save the results as JSON (default: %(default)s)",
    )


def parser() -> argparse.ArgumentParser:
    from shardstudio.cli.request_flags import add_tasks

    root = _Parser(
        prog="shardstudio",
        description="Drawing, inpainting and editing with image models, sharded over your GPUs.",
    )
    root.add_argument("--version", action="version", version=__version__)
    _settings_flags(root, serving=True)
    commands = root.add_subparsers(dest="command")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        _settings_flags(command, serving=name == "serve")
        if name == "bench":
            _bench_flags(command)
        if name == "models":
            command.add_argument("--json", action="store_true", help="print it as JSON")
        if name in ("generate", "plan"):
            for leaf in add_tasks(command, name):
                _settings_flags(leaf, serving=False)
    return root


def main(arguments: Sequence[str] | None = None) -> int:
    # Each one removes temporary files. A shell's background job starts with SIGINT ignored.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    _open_closed_streams()
    _print_any_path()
    try:
        return _run(arguments)
    except StudioError as error:
        _report(error)
        return 2 if isinstance(error, BadInput) else 1
    except ModuleNotFoundError as error:  # as after an installation for scripts alone
        remedy = 'Install Shard Studio with its extra, as in: pip install ".[app]"'
        _report(StudioError(f"The app needs {error.name}, which is not installed. {remedy}"))
        return 1
    except KeyboardInterrupt:
        for number in _STOP_SIGNALS:  # another, while Python shuts down, would print a traceback
            signal.signal(number, signal.SIG_DFL)
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        return _READER_GONE
    finally:
        _flush_streams()


def _run(arguments: Sequence[str] | None) -> int:
    from shardstudio.settings import sources

    options = parser().parse_args(arguments)
    chosen = sources.load(_joined(vars(options)))
    try:
        if options.command in (None, "serve"):
            from shardstudio_ui.serving import serve

            return serve(chosen)
        return importlib.import_module(f"shardstudio.cli.{options.command}").run(options, chosen)
    except BadInput as error:
        raise BadInput(sources.naming_the_file(str(error), chosen)) from None


def _joined(flags: dict[str, Any]) -> dict[str, Any]:
    """With one list for a flag that was repeated, before the command and after it."""
    joined = dict(flags)
    for key in [key for key in flags if " " in key]:
        name = key.partition(" ")[0]
        joined[name] = [*joined.get(name, ()), *joined.pop(key)]
    return joined


def _report(error: StudioError) -> None:
    with contextlib.suppress(BrokenPipeError):  # the exit code still tells
        print(f"error: {error}", file=sys.stderr)


def _open_closed_streams() -> None:
    """After `>&-`, a worker's pipe would get the free number, and the worker's prints with it."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # the lowest that is free
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))


def _print_any_path() -> None:
    """On Windows a pipe or a file would get the ANSI code page, which lacks most characters."""
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=sys.getfilesystemencoding(), errors=errors)


def _flush_streams() -> None:
    """Python would flush them as it ends, and complain of a reader that has gone."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
