"""Arguments, then Settings, then a command. Bad input exits 2 with one message."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from app import __version__, settings
from app.errors import BadInput, StudioError
from app.requests import FITS, PREPROCESSORS, SAMPLERS, SIDES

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


def _model_flags(parser: argparse.ArgumentParser, kind: str) -> None:
    parser.add_argument("--model", metavar="X", help="a catalog name, a Hub id or a path")
    parser.add_argument("--base", metavar="X", help="supplies what a single-file model lacks")
    parser.add_argument("--vae", metavar="X")
    parser.add_argument("--lora", metavar="FILE[:WEIGHT]", action="append", default=[])
    parser.add_argument("--size", metavar="WxH", help="by default, the picture's shape")
    parser.add_argument("--steps", metavar="N", type=int)
    parser.add_argument("--count", metavar="N", type=int, default=1, help="pictures a prompt")
    if kind == "flux":
        parser.add_argument("--controlnet", metavar="X", action="append", default=[])


def _generate_flags(parser: argparse.ArgumentParser, kind: str) -> None:
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", metavar="TEXT", default="")
    prompts.add_argument("--prompts", metavar="FILE", type=Path, help="one prompt a line")
    parser.add_argument("--guidance", metavar="F", type=float)
    parser.add_argument("--seed", metavar="N", type=int)
    parser.add_argument("--out", metavar="DIR", type=Path, default=Path("outputs"))
    if kind == "flux":
        group = parser.add_argument_group("controls (give each flag twice for two controls)")
        flags: dict[str, dict[str, Any]] = {
            "image": {"metavar": "FILE", "type": Path},
            "preprocess": {"choices": PREPROCESSORS},
            **{
                f"control-{name}": {"metavar": "F", "type": float}
                for name in ("scale", "start", "end")
            },
            **{
                name: {"metavar": "N", "type": int}
                for name in ("control-mode", "canny-low", "canny-high")
            },
        }
        for name, options in flags.items():
            group.add_argument(f"--{name}", action="append", default=[], **options)
        parser.add_argument("--fit", choices=FITS, default="crop", help="if the shapes differ")
        parser.add_argument(
            "--save-control", action="store_true", help="also write the control maps"
        )
        return
    parser.add_argument("--image", metavar="FILE", type=Path)
    parser.add_argument("--mask", metavar="FILE", type=Path, help="white or painted is repainted")
    parser.add_argument("--negative-prompt", metavar="TEXT", default="")
    parser.add_argument("--strength", metavar="F", type=float)
    parser.add_argument("--sampler", choices=SAMPLERS, default="default")
    parser.add_argument("--invert", action="store_true", help="invert the mask")
    parser.add_argument("--grow", metavar="PX", type=int, default=0)
    parser.add_argument("--feather", metavar="PX", type=int, default=0)
    parser.add_argument("--whole", action="store_true", help="work on the whole picture")
    parser.add_argument("--context", metavar="F", type=float, default=0.25, help="round the mask")
    for side in SIDES:
        parser.add_argument(f"--outpaint-{side}", metavar="PX", type=int, default=0)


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
        kinds = command.add_subparsers(dest="kind", required=True)
        for kind in ("flux", "inpaint"):
            leaf = kinds.add_parser(kind)
            _model_flags(leaf, kind)
            if name == "generate":
                _generate_flags(leaf, kind)
            else:
                leaf.add_argument(
                    "--assume-gpus", metavar="CARDS", help="2x24GiB,12GiB, or a Spaces tier"
                )
                leaf.add_argument("--json", action="store_true")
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
