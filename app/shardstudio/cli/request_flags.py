"""The flags of ``generate`` and ``plan``, made from the fields of each task's request."""

import argparse
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardstudio import pipelines
from shardstudio.checkpoints.hub.sources import local_path
from shardstudio.errors import BadInput
from shardstudio.planning import LINKS
from shardstudio.requests.batches.sources import one_or_many
from shardstudio.requests.batches.sweeps import sweepable
from shardstudio.requests.options import Option, Options
from shardstudio.requests.output import Output
from shardstudio.requests.tasks import Request


class _Pictures(argparse.Action):
    def __call__(self, parser: Any, flags: Any, paths: Any, flag: str | None = None) -> None:
        setattr(flags, self.dest, one_or_many(_expanded(paths)))


class _AppendPictures(argparse.Action):
    def __call__(self, parser: Any, flags: Any, paths: Any, flag: str | None = None) -> None:
        earlier = getattr(flags, self.dest) or ()
        setattr(flags, self.dest, [*earlier, one_or_many(_expanded(paths))])


def _expanded(paths: list[Path]) -> list[Path]:
    """cmd and PowerShell leave * and ? to the program. Brackets are only part of a name there."""
    found = []
    for path in paths:
        if os.path.lexists(path) or not {"*", "?"} & set(str(path)):
            found.append(path)
        elif matches := sorted(glob.glob(str(path).replace("[", "[[]"))):  # noqa: PTH207
            found += map(Path, matches)
        else:
            raise BadInput(
                f"No file matches {path.name!r} in {path.parent}. Check the folder and the ending."
            )
    return found


def add_tasks(
    command_parser: argparse.ArgumentParser, command_name: str
) -> list[argparse.ArgumentParser]:
    """Adds a subcommand for each task, and returns their parsers."""
    leaves = []
    subcommands = command_parser.add_subparsers(dest="task", required=True)
    for name, task in pipelines.commands().items():
        summary = pipelines.summary_of(name)
        leaf = subcommands.add_parser(name, help=summary, description=summary)
        _add_request_flags(leaf, task, takes_many=command_name == "generate")
        if command_name == "generate":
            _add_generate_flags(leaf, task)
        else:
            _add_plan_flags(leaf)
        leaves.append(leaf)
    return leaves


def _add_request_flags(
    parser: argparse.ArgumentParser, task: type[Request], takes_many: bool
) -> None:
    options = dict(task.options())
    prompts = parser.add_mutually_exclusive_group()
    _add_flag(prompts, options.pop("prompts"), "--prompt", repeats=False)
    prompts.add_argument(
        "--prompts",
        metavar="FILE",
        type=local_path,
        help="a text file with one prompt on each line",
    )
    for option in options.values():
        if group := _flag_group(option):
            section = parser.add_argument_group(option.description)
            for inner in group.options().values():
                _add_flag(section, inner, inner.flag, repeats=True, takes_many=takes_many)
        else:
            for flag in _flags(option):
                _add_flag(parser, option, flag, repeats=option.is_list, takes_many=takes_many)


def _add_generate_flags(parser: argparse.ArgumentParser, task: type[Request]) -> None:
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=local_path,
        default=Path("outputs"),
        help="the folder to write to (default: outputs)",
    )
    files = parser.add_argument_group("the files")
    for option in Output.options().values():
        _add_flag(files, option, option.flag, repeats=False)
    files.add_argument(
        "--skip-existing",
        action="store_true",
        help="make only the pictures whose files are not in --out yet",
    )
    parser.add_argument(
        "--sweep",
        metavar="NAME=A,B,C",
        action="append",
        default=[],
        help="try these values of a setting, and make a grid of them; give it twice for two. NAME "
        f"is one of {', '.join(sweepable(task)).replace('_', '-')}",
    )
    parser.add_argument(
        "--from",
        dest="repeated",
        metavar="PICTURE",
        type=local_path,
        help="repeat this picture, also one of Forge, ComfyUI or InvokeAI; other flags change its "
        "settings",
    )
    if "controls" in task.options():
        parser.add_argument(
            "--save-control", action="store_true", help="also write the control maps"
        )


def _add_plan_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--assume-gpus",
        metavar="CARDS",
        help="plan for other cards: 2x3090, 4090,12GiB, or a Spaces tier",
    )
    add_link_flag(parser)
    parser.add_argument(
        "--assume-ram",
        metavar="SIZE",
        help="free host memory to plan for (default: this machine's, or enough for other cards)",
    )
    parser.add_argument(
        "--assume-os",
        type=str.lower,
        choices=("windows", "linux"),
        help="the system to plan for (default: this one, or Linux for a Spaces tier)",
    )
    parser.add_argument("--blocks", action="store_true", help="also list where each block goes")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def add_link_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--assume-link",
        type=str.lower,
        choices=LINKS,
        help="the link between the assumed cards (default: pcie3, or the tier's own)",
    )


def _flag_group(option: Option) -> type[Options] | None:
    """The class of its items, if each of their options has a flag."""
    return None if option.shown.as_text else option.group


def _flags(option: Option) -> list[str]:
    if option.shown.parts and not option.shown.as_text:
        return [f"{option.flag}-{part}" for part in option.shown.parts]
    return [option.flag]


def _add_flag(
    parser: Any, option: Option, flag: str, *, repeats: bool, takes_many: bool = False
) -> None:
    """Its value stays None unless it is given, so that the field alone holds the default."""
    if option.value_type is bool:
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=option.help)
        return
    if option.is_picture and takes_many:
        action = _AppendPictures if repeats else _Pictures
        text = f"{option.description}; several files or a folder make a batch"
        parser.add_argument(
            flag, action=action, nargs="+", type=local_path, metavar="FILE", help=text
        )
        return
    value_type = str if option.shown.as_text else option.value_type
    convert = local_path if option.is_picture else value_type
    parser.add_argument(
        flag,
        action="append" if repeats else "store",
        type=option.shown.spelling if option.choices else convert,
        choices=option.choices or None,
        metavar=option.metavar,
        help=option.help,
    )


def request_values(flags: argparse.Namespace) -> dict[str, Any]:
    """The fields that were given. ``--prompts`` is left to the caller, as it names a file."""

    def given(flag: str) -> Any:
        return getattr(flags, flag.removeprefix("--").replace("-", "_"))

    values: dict[str, Any] = {}
    value: Any
    for name, option in pipelines.request_type(flags.task).options().items():
        if group := _flag_group(option):
            value = list(_items({n: given(o.flag) for n, o in group.options().items()})) or None
        elif len(parts := _flags(option)) > 1:
            # With --from, a part that is left out is filled in from the picture.
            defaults = [None] * len(parts) if getattr(flags, "repeated", None) else option.default
            pairs = zip(map(given, parts), defaults, strict=True)
            value = [default if part is None else part for part, default in pairs]
            value = value if any(given(part) is not None for part in parts) else None
        else:
            value = given(option.flag)
        if value is not None:
            values[name] = [value] if name == "prompts" else value
    return values


def output_of(flags: argparse.Namespace) -> Output:
    given = {name: value for name in Output.options() if (value := vars(flags)[name]) is not None}
    if quoted := re.fullmatch("'(.*)'", given.get("name", "")):  # cmd passes these quotes on
        given["name"] = quoted[1]
    return Output(**given)


def _items(lists: dict[str, list[Any] | None]) -> Iterator[dict[str, Any]]:
    """A flag that is given once holds for every item."""
    given = {name: values for name, values in lists.items() if values}
    for index in range(max(map(len, given.values()), default=0)):
        yield {name: values[min(index, len(values) - 1)] for name, values in given.items()}
