"""Plans that are asked for without a job: by ``plan``, the API and the page."""

from dataclasses import replace
from typing import Any

from PIL import Image

from app import pipelines
from app.checkpoints.download import download_bytes
from app.engine.resolve import Chosen, Resolved, Resolver
from app.errors import DoesNotFit
from app.pipelines.pipeline import no_map
from app.planning import PRESETS, Host, Plan, Planner, assumed, report
from app.requests import Values
from app.units import parse_cards


def subject(
    resolver: Resolver, task: str, values: Values, owner: bool = True, *, typical: bool = False
) -> Resolved:
    """A request resolved as a job's would be, with blank squares for the pictures that it lacks.

    ``typical`` also adds the optional ones that such a job usually has.
    """
    request_type = pipelines.request_type(task)
    request = request_type(**request_type.with_examples(values, _blank))
    if typical:
        values = resolver.choose(request, owner).pipeline.typical(values, _blank)
        request = request_type(**request_type.with_examples(values, _blank))
    return resolver.resolve(request, owner, no_map)


def recommended(resolver: Resolver, task: str, values: Values, owner: bool) -> Chosen:
    """With the model's values for those left open. Unlike a subject, it need not fit the limits."""
    request_type = pipelines.request_type(task)
    chosen = resolver.choose(request_type(**request_type.with_examples(values, _blank)), owner)
    return replace(chosen, request=chosen.pipeline.complete(chosen.request, chosen.stack))


def _blank(name: str) -> Image.Image:
    return Image.new("RGB", (16, 16), "white")  # as a mask, it covers everything


def assumed_host(text: str) -> Host:
    """A Spaces tier by name, or a list of cards."""
    return PRESETS.get(text.strip()) or assumed(parse_cards(text))


def outcome(planner: Planner) -> Plan | str:
    try:
        return planner.plan()
    except DoesNotFit as error:
        return str(error)


def download_size(planner: Planner) -> int:
    return download_bytes(planner.stack, planner.parameters)


def as_json(planner: Planner, plan: Plan | str) -> dict[str, Any]:
    """What `plan --json` prints and the API answers."""
    answer = report.as_json(plan, planner.host, planner.budgets, planner.hardware.strategy)
    return answer | {"download_bytes": download_size(planner)}
