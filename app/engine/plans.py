"""Plans that are asked for without a job: by ``plan``, the API and the page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from app.checkpoints import Stack, describe
from app.checkpoints.download import download_bytes
from app.engine.resolve import Resolver, recommended, workload
from app.errors import BadInput, DoesNotFit
from app.imaging.control import Size, size_like
from app.planning import PRESETS, Host, Plan, Planner, Workload, assumed, report
from app.units import parse_cards


@dataclass(frozen=True)
class Question:
    kind: str
    model: str | None = None
    controlnets: Sequence[str | None] = (None,)  # one for each control
    vae: str | None = None
    base: str | None = None
    loras: Sequence[str] = ()
    size: Size | None = None
    shape: Size = (1, 1)  # of the picture, which an open size follows
    steps: int | None = None


def subject(resolver: Resolver, question: Question, owner: bool = True) -> tuple[Stack, Workload]:
    if question.kind not in ("flux", "inpaint"):
        raise BadInput("pipeline must be flux or inpaint.")
    nets = list(question.controlnets) if question.kind == "flux" else []
    selection = resolver.selection(
        question.kind, question.model, nets, question.vae, question.base, owner
    )
    stack = describe(selection)
    size = question.size or size_like(question.shape, stack.native_size, stack.size_multiple)
    resolver.check_size(size, stack)
    steps = question.steps or recommended(selection, stack).steps or 1
    loras = [resolver.reference(name, "lora", owner) for name in question.loras]
    return stack, workload(size, steps, loras, controls=len(nets))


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
