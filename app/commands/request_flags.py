"""The flags that describe a request, for ``generate`` and ``plan``."""

import argparse
from pathlib import Path
from typing import Any

from app.requests import FITS, PREPROCESSORS, SAMPLERS, SIDES


def add_tasks(
    command_parser: argparse.ArgumentParser, command_name: str
) -> list[argparse.ArgumentParser]:
    """Adds a subcommand for each task, and returns their parsers."""
    leaves = []
    kinds = command_parser.add_subparsers(dest="kind", required=True)
    for kind in ("flux", "inpaint"):
        leaf = kinds.add_parser(kind)
        _model_flags(leaf, kind)
        if command_name == "generate":
            _generate_flags(leaf, kind)
        else:
            leaf.add_argument(
                "--assume-gpus", metavar="CARDS", help="2x24GiB,12GiB, or a Spaces tier"
            )
            leaf.add_argument("--json", action="store_true")
        leaves.append(leaf)
    return leaves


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
