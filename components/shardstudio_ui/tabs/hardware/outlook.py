"""What "Plan for" shows: the last tab's job, a real model for a toy one, and the plan."""

from html import escape
from typing import Any

from shardstudio import pipelines
from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.hub.download import free_disk_bytes
from shardstudio.engine import Engine, plans
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.engine.wording import counted, download_text
from shardstudio.errors import BadInput
from shardstudio.planning import Plan, Planner, report
from shardstudio.planning.advice import Advice
from shardstudio.planning.report import HEADINGS, Comparison
from shardstudio.planning.strategies import STRATEGIES
from shardstudio.requests.tasks import NO_CONTROLNET, Request, Values
from shardstudio.settings import COMPONENT_LABELS
from shardstudio.units import parse_size, seconds_text, step_text
from shardstudio_ui.studio import Studio
from shardstudio_ui.tabs.forecasts import Question, subject_of
from shardstudio_ui.widgets import panel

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


def job_text(engine: Engine, subject: Resolved) -> str:
    def title(reference: str) -> str:
        entry = catalog.find(reference)
        return entry.title if entry else engine.resolver.library.public_name(reference)

    models, work = title(subject.selection.model), subject.work
    if nets := subject.selection.controlnets:
        models += f" with {' and '.join(map(title, nets))}"
    elif "controls" in subject.pipeline.options:
        models += " without a control"
    tiles = f"each of {work.tiles} tiles of " if work.tiles > 1 else ""
    return f"{models}, {tiles}{work.width}x{work.height}, {counted(subject.inputs.steps, 'step')}"


def plan_html(planner: Planner, job: str) -> str:
    """The verdict and the time come first, and the modules last."""
    plan = plans.outcome(planner)
    chosen = plan if isinstance(plan, Plan) else None
    comparison, advice = Comparison(planner, chosen), Advice(planner, chosen)
    fast = f"<p>{escape(advice.int8_text)}</p>" if advice.int8_text else ""
    subject = f'<p class="job">{escape(job)}</p>'
    if isinstance(plan, str):
        parts = [
            f'<div class="status failed answer"><h3>Does not fit</h3>{subject}'
            f"<p>{escape(plan)}</p>{fast}</div>",
            _strategies_html(comparison, planner, None),
        ]
    else:
        parts = [
            f'<div class="status done answer"><h3>Fits, with {plan.strategy}</h3>{subject}'
            f"{_times_html(plan)}<p>{escape(plan.reason)} {escape(comparison.gain_text(plan))}</p>"
            f"{fast}</div>",
            *(f'<p class="notice">{escape(note)}</p>' for note in (*plan.notes, *advice.notes)),
            _strategies_html(comparison, planner, plan),
            _memory_html(plan, planner),
            _modules_html(plan, planner),
        ]
    return f'<div class="outlook">{"".join(parts)}</div>'


def _times_html(plan: Plan) -> str:
    times = {
        "one picture": seconds_text(plan.picture_seconds),
        "each of a batch": seconds_text(plan.batch_seconds),
        "a step": step_text(plan.step_seconds),
    }
    cells = "".join(f"<div><b>{time}</b> {what}</div>" for what, time in times.items())
    return f'<div class="times">{cells}</div>'


def _strategies_html(comparison: Comparison, planner: Planner, chosen: Plan | None) -> str:
    basis = f'<p class="hint">{comparison.basis}</p>'
    if len(planner.host.cards) == 1:  # the others all need two
        return basis if chosen else ""

    def row(name: str, outcome: Plan | str) -> str:
        if isinstance(outcome, str):
            cells = f'<td colspan="{len(HEADINGS)}" class="hint">{escape(outcome)}</td>'
        else:
            unbroken = (cell.replace(" s", "&nbsp;s") for cell in comparison.cells(outcome))
            cells = "".join(f"<td>{cell}</td>" for cell in unbroken)
        mark = ' aria-current="true"' if outcome is chosen else ""
        summary = f'<span class="hint">{escape(STRATEGIES[name].summary)}</span>'
        return f"<tr{mark}><td><b>{name}</b> {summary}</td>{cells}</tr>"

    rows = "".join(row(name, outcome) for name, outcome in comparison.outcomes.items())
    headings = "".join(f"<th>{h[0].upper()}{h[1:]}</th>" for h in ("strategy", *HEADINGS))
    return f'<table class="strategies"><tr>{headings}</tr>{rows}</table>{basis}'


def _memory_html(plan: Plan, planner: Planner) -> str:
    cards = {card.index: card for card in planner.host.cards}
    bars = "".join(
        f'<div class="planned"><b>GPU {gpu.index}</b> {escape(cards[gpu.index].name)}'
        f"{panel.forecast_html(gpu, cards[gpu.index])}</div>"
        for gpu in plan.gpus
    )
    names = {name for gpu in plan.gpus for name, size in gpu.component_bytes.items() if size}
    parts = {name: label for name, label in COMPONENT_LABELS.items() if name in names}
    parts["working"] = "Working memory"
    if any(gpu.workspace_bytes for gpu in plan.gpus):
        parts["workspace"] = "Workspaces"
    key = "".join(f'<span><i class="part-{n}"></i>{label}</span>' for n, label in parts.items())
    download = download_text(plans.download_size(planner), free_disk_bytes())
    return (
        f'<h4>Memory</h4><div class="planned-cards">{bars}</div><div class="key">{key}</div>'
        f'<p class="hint">{report.host_text(plan.host)} {download}</p>{panel.cuts_html(plan)}'
    )


def _modules_html(plan: Plan, planner: Planner) -> str:
    rows = "".join(
        f"<tr><td>{escape(paths)}</td><td>{device.replace(',', ', ')}</td></tr>"
        for paths, device in report.runs(plan, planner.host)
    )
    return (
        '<details class="modules"><summary>Where each module goes</summary>'
        f"<table><tr><th>Modules</th><th>Device</th></tr>{rows}</table></details>"
    )
