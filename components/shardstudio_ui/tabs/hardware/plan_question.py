"""What "Plan for" plans: the last tab's job, with a real model in place of a toy one."""

from typing import Any

from shardstudio import pipelines
from shardstudio.checkpoints import catalog
from shardstudio.engine import plans
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.errors import BadInput
from shardstudio.requests.tasks import NO_CONTROLNET, Request, Values
from shardstudio.units import parse_size
from shardstudio_ui.studio import Studio
from shardstudio_ui.tabs.form.forecasts import Question, subject_of

SIZE_LABEL, STEPS_LABEL = "Planned size", "Planned steps"
_TOY_SIDE = 128
_ADVISED = ("steps", "guidance", "strength")


def typed_fields(size: str | None, steps: str | None) -> Values:
    fields: dict[str, Any] = {}
    if size := (size or "").strip():
        try:
            fields["size"] = parse_size(size)
        except BadInput:
            raise BadInput(f"{SIZE_LABEL} is '{size}'. Write it as 1024x768.") from None
    if steps := (steps or "").strip():
        bounds = Request.options()["steps"].bounds
        assert bounds
        low, high = bounds
        if not (steps.isdecimal() and low <= float(steps) <= high):
            raise BadInput(f"{STEPS_LABEL} is '{steps}'. Use a whole number from {low} to {high}.")
        fields["steps"] = int(steps)
    return fields


def subject(
    studio: Studio, question: Question, typed: Values, *, owner: bool, own_cards: bool
) -> Resolved:
    task, fields = question.task, question.fields
    if not own_cards and (real := _for_a_real_model(studio, question, owner)) is not None:
        fields, owner = real, True  # nothing is left that names a file
    return subject_of(studio, Question(task, {**fields, **typed}), owner)


def _for_a_real_model(studio: Studio, question: Question, owner: bool) -> Values | None:
    """Nobody buys cards for the toy models. None if the question is not about one."""
    task, given = question.task, question.fields
    toy = studio.engine.recommended(task, {"model": given.get("model")}, owner)
    advised = toy.request
    entry = catalog.find(advised.model or "")
    if not (entry and entry.demo):
        return None
    options = advised.options()
    # Without all that can name a file: models, LoRAs, controls, and a prompt's tags.
    fields = {
        name: value
        for name, value in given.items()
        if not (options[name].model or options[name].group or name == "prompts")
    }
    for name in _ADVISED:
        if name in fields and fields[name] == getattr(advised, name):
            del fields[name]
    size = studio.engine.recommended(task, given, owner).request.size
    if size and max(size) <= _TOY_SIDE:
        del fields["size"]
    # Left open, the usual control would get the toy ControlNet.
    controls = toy.pipeline.typical(given, lambda _: plans.square_stand_in()).get("controls")
    if controls is not None:
        fields["controls"] = [_real_control(control) for control in controls]
    return fields | {"model": catalog.default(*pipelines.kinds_of(task)).name}


def _real_control(control: Values) -> Values:
    is_none = control.get("controlnet") == NO_CONTROLNET
    net = NO_CONTROLNET if is_none else catalog.default("controlnet").name
    return {key: control[key] for key in ("image", "scale") if key in control} | {"controlnet": net}
