"""A plan as the Hardware tab shows it: the verdict and the time first, and the modules last."""

from html import escape

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.hub.download import free_disk_bytes
from shardstudio.engine import Engine, plans
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.engine.wording import counted, download_text
from shardstudio.planning import Plan, Planner, report
from shardstudio.planning.search.comparison import HEADINGS, Comparison
from shardstudio.planning.strategies import STRATEGIES
from shardstudio.settings import COMPONENT_LABELS
from shardstudio.units import seconds_text, step_text
from shardstudio_ui.widgets import panel


def job_text(engine: Engine, subject: Resolved) -> str:
    def title(reference: str) -> str:
        entry = catalog.find(reference)
        return entry.title if entry else engine.public_name(reference)

    models, work = title(subject.selection.model), subject.work
    if nets := subject.selection.controlnets:
        models += f" with {' and '.join(map(title, nets))}"
    elif "controls" in subject.request.options():
        models += " without a control"
    return f"{models}, {work.width}x{work.height}, {counted(subject.inputs.steps, 'step')}"


def plan_html(planner: Planner, job: str) -> str:
    plan, comparison = plans.outcome(planner), Comparison(planner)
    subject = f'<p class="job">{escape(job)}</p>'
    if isinstance(plan, str):
        parts = [
            f'<div class="status failed answer"><h3>Does not fit</h3>{subject}'
            f"<p>{escape(plan)}</p></div>",
            _strategies_html(comparison, planner, None),
        ]
    else:
        parts = [
            f'<div class="status done answer"><h3>Fits, with {plan.strategy}</h3>{subject}'
            f"{_times_html(plan)}<p>{escape(plan.reason)} {escape(comparison.gain_text(plan))}</p>"
            "</div>",
            *(f'<p class="notice">{escape(note)}</p>' for note in plan.notes),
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
        # By name a strategy gets every GPU that it can use, and auto may give it fewer.
        is_chosen = isinstance(outcome, Plan) and chosen and outcome.groups == chosen.groups
        mark = ' aria-current="true"' if is_chosen else ""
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
