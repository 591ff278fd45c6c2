"""``models``: what can be used for which task, and why the rest cannot."""

import json
import textwrap
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

from shardstudio.cli import shared
from shardstudio.engine.intake.inventory import Inventory, Model, inventory
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import printable
from shardstudio.planning.report import table
from shardstudio.settings import Settings
from shardstudio.units import transfer_text

_WIDTH = 100


def run(options: Namespace, settings: Settings) -> int:
    settings, host = shared.find_gpus(settings)
    found = inventory(Resolver(settings), host)
    print(json.dumps(asdict(found), indent=2) if options.json else "\n\n".join(_sections(found)))
    return 0


def _sections(found: Inventory) -> Iterator[str]:
    if found.models:
        yield table([("Model", "Tasks", "Download", "Licence"), *map(_row, found.models)])
    if found.parts:
        rows = ((printable(p.name), ", ".join(p.kinds), ", ".join(p.families)) for p in found.parts)
        yield table([("Part", "Kind", "For"), *rows])
    names_by_reason = defaultdict(list)
    for unusable in found.unusable:
        names_by_reason[printable(unusable.reason)].append(printable(unusable.name))
    if names_by_reason:
        yield "Cannot be used:"
    for reason, names in names_by_reason.items():
        yield f"{_wrapped(', '.join(names), '')}\n{_wrapped(reason, '    ')}"


def _row(model: Model) -> tuple[str, ...]:
    tasks = (f"{task} (default)" if task in model.default_for else task for task in model.tasks)
    download = transfer_text(model.download_bytes) if model.download_bytes else "none"
    return printable(model.name), ", ".join(tasks), download, model.licence or ""


def _wrapped(text: str, indent: str) -> str:
    """Names and addresses stay whole, so that they can be copied."""
    lines = textwrap.wrap(
        text, _WIDTH - len(indent), break_long_words=False, break_on_hyphens=False
    )
    return textwrap.indent("\n".join(lines), indent)
