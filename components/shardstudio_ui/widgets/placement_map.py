"""The placement map: each loaded component once, with the cards that hold it and their shares."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from shardstudio.engine.status import Loaded
from shardstudio.events import Cell
from shardstudio.planning import Plan
from shardstudio.planning.strategies import STRATEGIES
from shardstudio.settings import COMPONENT_LABELS
from shardstudio.units import memory_text, transfer_text

GPU_COLOURS = 8
_DENOISING = ("transformer", "unet", "controlnet", "controlnet_2")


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
