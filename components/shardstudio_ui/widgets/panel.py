"""The GPU cards and the placement map, as HTML."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from shardstudio.engine.status import HISTORY_SECONDS, GpuStatus, Loaded, Status
from shardstudio.engine.wording import counted
from shardstudio.events import Cell, Done
from shardstudio.planning import Card, Plan
from shardstudio.planning.plan import GpuForecast
from shardstudio.planning.strategies import STRATEGIES
from shardstudio.settings import COMPONENT_LABELS
from shardstudio.units import memory_text, seconds_text, transfer_text

_NAMES = {  # in the order of the legend, where the ControlNets come first
    **dict(sorted(COMPONENT_LABELS.items(), key=lambda item: "controlnet" not in item[0])),
    "working": "Working memory",
    "workspace": "Workspaces",
    "cached": "Cache, free for the next picture",
    "other": "Other programs and driver",
}
_BLOCKED = "It would fit, but cannot be downloaded. The note above Generate says why."
GPU_COLOURS = 8
_DENOISING = ("transformer", "unet", "controlnet", "controlnet_2")


def panel_html(
    status: Status,
    forecast: Plan | str | None,
    selected: Collection[int] | None = None,
    is_blocked: bool = False,
) -> str:
    """``selected`` has the cards that jobs may use, unless that is all of them.

    With ``is_blocked``, the model is not here and cannot be downloaded.
    """
    planned = {gpu.index: gpu for gpu in forecast.gpus} if isinstance(forecast, Plan) else {}
    cards = "".join(
        _card(gpu, planned.get(gpu.card.index), status.last_done, selected) for gpu in status.gpus
    )
    shown = {name for gpu in status.gpus for name in gpu.component_bytes}
    shown |= {name for plan in planned.values() for name in plan.component_bytes}
    shown |= {"working"} | {"other" for gpu in status.gpus if gpu.other_bytes}
    shown |= {"cached" for gpu in status.gpus if gpu.cached_bytes}
    shown |= {"workspace" for plan in planned.values() if plan.workspace_bytes}
    legend = "".join(
        f'<span><i class="part-{name}"></i>{title}</span>'
        for name, title in _NAMES.items()
        if name in shown
    )
    maps = (
        "".join(map(map_html, status.loaded))
        or '<p class="hint">Nothing is loaded. The first job loads its model.</p>'
    )
    jobs = f'<span class="hint">{counted(status.jobs, "job")}</span>' if status.jobs else ""
    notes = forecast.notes if isinstance(forecast, Plan) else ()
    notices = "".join(f'<p class="notice">{escape(note)}</p>' for note in notes)
    verdict = _verdict(_BLOCKED if is_blocked and planned else forecast, len(notes))
    # What may grow long comes after the map, which so stays in view.
    return (
        f'<div class="panel">{verdict}<div class="gpus">{cards}</div>'
        f'<div class="details"><h2>Placement{jobs}</h2>{maps}</div><div>{notices}</div>'
        f'<div class="legend">{legend}</div>'
        f'<div class="details">{_last_job(status.last_done)}</div></div>'
    )


def _bar(parts: Iterable[tuple[str, int]], total_bytes: int, kind: str) -> str:
    spans = "".join(
        f'<span class="part-{name}" style="width:{100 * size / total_bytes:.2f}%" '
        f'title="{_NAMES[name]}: {memory_text(size)}"></span>'
        for name, size in parts
        if size
    )
    return f'<div class="bar {kind}">{spans}</div>'


def forecast_html(gpu: GpuForecast, card: Card) -> str:
    parts = [
        *gpu.component_bytes.items(),
        ("working", gpu.peak_bytes - gpu.weights_bytes),
        ("workspace", gpu.workspace_bytes),
        ("other", card.used_bytes),
    ]
    return (
        f'{_bar(parts, card.total_bytes, "forecast")}<div class="figures forecast-text" title="The '
        f'peak with its workspaces, and what may be used">{_forecast_text(gpu)}</div>'
    )


def _forecast_text(gpu: GpuForecast) -> str:
    if not gpu.peak_bytes:
        return "Forecast: not needed"
    return f"Forecast: {memory_text(gpu.needed_bytes)} of {memory_text(gpu.budget_bytes)}"


def _card(
    gpu: GpuStatus, planned: GpuForecast | None, last: Done | None, selected: Collection[int] | None
) -> str:
    card, reading = gpu.card, gpu.reading
    parts = [
        *gpu.component_bytes.items(),
        ("working", gpu.working_bytes),
        ("cached", gpu.cached_bytes),
        ("other", gpu.other_bytes),
    ]
    readings = [
        form.format(value)
        for form, value in (
            ("{}% busy", reading.utilisation_percent),
            ("{} °C", reading.temperature_celsius),
            ("{:.0f} W", reading.power_watts),
        )
        if value is not None
    ]
    if last and last.seconds:
        busy_seconds = last.busy_seconds.get(card.index, 0)
        readings.append(f"last job: busy {min(1, busy_seconds / last.seconds):.0%}")
    model = card.name.removeprefix("NVIDIA ").removeprefix("GeForce ")
    amounts = {"used": gpu.used_bytes - gpu.cached_bytes}
    if gpu.cached_bytes:
        amounts["cache"] = gpu.cached_bytes
    amounts["free"] = max(0, card.total_bytes - gpu.used_bytes)
    figures = "".join(f"<span>{memory_text(n)} {name}</span>" for name, n in amounts.items())
    used = f"{memory_text(amounts['used'])} used"
    title = " · ".join([used, *([_forecast_text(planned)] if planned else []), *readings])
    is_off = selected is not None and card.index not in selected
    mark = '<em title="Choose it in the Hardware tab">not selected</em>' if is_off else ""
    return (
        f'<section class="{"gpu off" if is_off else "gpu"}" data-gpu="{card.index}" '
        f'data-used="{gpu.used_bytes}" title="{title}">'
        f'<header><i class="cell on-{card.index % GPU_COLOURS}">{card.index}</i>'
        f'<b title="{escape(card.name)}">{escape(model)}</b>{mark or _memory_graph(gpu)}</header>'
        f"{_bar(parts, card.total_bytes, 'live')}"
        f'<div class="figures">{figures}</div>'
        f"{forecast_html(planned, card) if planned else ''}"
        f'<div class="figures readings">{" · ".join(readings)}</div></section>'
    )


def _memory_graph(gpu: GpuStatus) -> str:
    history, total = gpu.history_bytes, gpu.card.total_bytes
    # From the left edge at once, so that an idle panel does not change.
    history = history[:1] * (HISTORY_SECONDS - len(history)) + history
    points = " ".join(f"{x},{19 - 18 * min(1, used / total):.1f}" for x, used in enumerate(history))
    return (
        f'<svg viewBox="0 0 {HISTORY_SECONDS - 1} 20" preserveAspectRatio="none" role="img">'
        f'<title>Memory in the last minute</title><polyline points="{points}"/></svg>'
    )


def _verdict(forecast: Plan | str | None, notes: int) -> str:
    """Its title says the same while the panel is folded."""
    if forecast is None:
        return "<div></div>"
    if isinstance(forecast, str):
        text = escape(forecast)
        return f'<div><div class="status failed verdict" title="{text}">{text}</div></div>'
    more = f' <span class="hint" title="Under the map">{counted(notes, "note")}</span>'
    return (
        '<div><div class="status done verdict" title="These settings fit.">These settings fit, '
        f"with <b>{forecast.strategy}</b>.{more if notes else ''}</div></div>"
    )


def cuts_html(plan: Plan) -> str:
    if not plan.traffic_bytes:
        return ""
    return (
        '<p class="hint">'
        f"{transfer_text(plan.traffic_bytes)} cross between GPUs in each step (counted).</p>"
    )


def _last_job(done: Done | None) -> str:
    if done is None:
        return ""
    phases = "".join(
        f"<span>{name} <b>{seconds_text(s)}</b></span>" for name, s in done.phase_seconds.items()
    )
    return (
        f'<h2>Last job<span class="hint">{seconds_text(done.seconds)}</span></h2>'
        f'<div class="legend phases">{phases}</div>'
    )


class Holding(NamedTuple):
    """What one card has of a component."""

    card: int | None  # None until it is loaded
    streamed: bool
    share: float  # of the component's work on one picture
    cells: Sequence[Cell]


def holdings(loaded: Loaded) -> dict[str, list[Holding]]:
    """By component. The cells are read from the tensors, and the ranks' shares are the plan's."""
    found: dict[str, list[Holding]] = defaultdict(list)
    for reports, ranks in zip(loaded.groups, loaded.plan.groups, strict=False):
        for rank, cells in enumerate(reports):
            for component in dict.fromkeys(cell.component for cell in cells):
                if share := _rank_share(loaded.plan, component, rank, ranks[rank].share):
                    own = [cell for cell in cells if cell.component == component]
                    found[component] += _by_card(own, share)
    return {name: found[name] for name in COMPONENT_LABELS if name in found}


def _rank_share(plan: Plan, component: str, rank: int, tokens: float) -> float:
    strategy = STRATEGIES[plan.strategy]
    if strategy.splits_tokens:
        if component.startswith("text_encoder"):  # the first rank encodes for all
            return 1.0 if rank == 0 else 0.0
        return tokens
    if component in plan.divided or (strategy.splits_batch and component in _DENOISING):
        return 1 / len(plan.groups[0])
    return 1.0


def _by_card(cells: Sequence[Cell], share: float) -> Iterator[Holding]:
    places = defaultdict(list)
    for cell in cells:
        places[cell.card, cell.streamed].append(cell)
    for (card, streamed), own in places.items():
        yield Holding(card, streamed, share * _size_bytes(own) / (_size_bytes(cells) or 1), own)


def _size_bytes(cells: Sequence[Cell]) -> int:
    return sum(cell.size_bytes for cell in cells)


def map_html(loaded: Loaded) -> str:
    """Each loaded component once, with the cards that hold it and their shares."""
    plan, held = loaded.plan, holdings(loaded)
    rows = "".join(
        f'<div class="map-row"><span><i class="part-{name}"></i>{COMPONENT_LABELS[name]}</span>'
        f"<div>{''.join(map(_holding_html, own))}</div></div>"
        for name, own in held.items()
    )
    remarks = [_meaning(plan)]
    if any(holding.streamed for own in held.values() for holding in own):
        remarks.append("Dashed is streamed from RAM.")
    if plan.traffic_bytes:
        remarks.append(
            '<span class="cut" title="Between GPUs, counted">'
            f"{transfer_text(plan.traffic_bytes)} cross in a step.</span>"
        )
    state = plan.strategy if loaded.ready else "loading"
    return (
        f'<div class="map"><h3>{escape(loaded.title)}<span class="hint">{state}</span></h3>'
        f'{rows}<p class="hint">{" ".join(filter(None, remarks))}</p></div>'
    )


def _meaning(plan: Plan) -> str:
    strategy, copies = STRATEGIES[plan.strategy], len(plan.groups)
    sentences = [f"{copies} copies, a picture each."] if copies > 1 else []
    if strategy.splits_tokens:
        sentences.append("Each GPU has a whole copy, and draws its share.")
    elif strategy.splits_batch:
        sentences.append("Each GPU has a whole copy, and runs half of the guidance.")
    elif plan.divided:
        sentences.append("Each GPU has a slice of every block.")
    return " ".join(sentences)


def _holding_html(holding: Holding) -> str:
    card, share, cells = holding.card, holding.share, holding.cells
    percent = "all" if share == 1 else f"{min(max(share, 0.01), 0.99):.0%}"
    names = dict.fromkeys(cell.name.split(",")[0].split(".")[0] for cell in cells)
    what = f"{memory_text(_size_bytes(cells))}: {escape(', '.join(names))}"
    width = f'style="flex-grow:{100 * share:.1f}"'
    if card is None:
        return f'<i class="share" {width} title="Not loaded yet, {what}"></i>'
    kind, where = (" streamed", "Streamed through") if holding.streamed else ("", "On")
    return (
        f'<i class="share on-{card % GPU_COLOURS}{kind}" {width} '
        f'title="{where} GPU {card} ({percent}), {what}">'
        f"<b><u>GPU </u>{card}</b><small>{percent}</small></i>"
    )
