"""A Plan, and its comparison with the other strategies, as JSON and as tables."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardstudio.planning.advice import DESKTOP_BYTES, Advice
from shardstudio.planning.hardware.cards import Host
from shardstudio.planning.plan import HostForecast, Plan, cards_of
from shardstudio.planning.search.planner import Planner
from shardstudio.units import GIB, memory_text, seconds_text, step_text, transfer_text

HEADINGS = "gain over one GPU", "a step", "one picture", "each of a batch"


def placement(plan: Plan, host: Host) -> dict[str, str]:
    """Module path -> device, for the first group. Streamed weights live on the CPU.

    A component that is all in one place is one entry; one that every rank holds a copy or a
    share of lists their devices.
    """
    entries: dict[str, dict[str, str]] = defaultdict(dict)
    for piece in plan.pieces:
        devices = (
            "cpu" if piece.name in rank.streamed else host.device(rank.cards[piece.name])
            for rank in plan.groups[0]
        )
        place = ",".join(dict.fromkeys(devices))
        entries[piece.component] |= {f"{piece.component}.{path}": place for path in piece.paths}
    merged: dict[str, str] = {}
    for component, paths_to in entries.items():
        places = set(paths_to.values())
        merged |= {component: places.pop()} if len(places) == 1 else paths_to
    return merged


def as_json(
    outcome: Plan | str, host: Host, budgets: Mapping[int, int], strategy: str
) -> dict[str, Any]:
    """``outcome`` is a Plan, or the reason why there is none."""
    if isinstance(outcome, str):
        unused = dict.fromkeys(("weights_bytes", "peak_bytes", "workspace_bytes"), 0)
        gpus = [{"index": i, **unused, "budget_bytes": budget} for i, budget in budgets.items()]
        return {
            "fits": False,
            "strategy": strategy,
            "reason": outcome,
            "placement": {},
            "host_bytes": 0,
            "host_available_bytes": host.memory_bytes,
            "gpus": gpus,
        }
    fields = ("index", "weights_bytes", "peak_bytes", "workspace_bytes", "budget_bytes")
    return {
        "fits": True,
        "strategy": outcome.strategy,
        "reason": outcome.reason,
        "notes": list(outcome.notes),
        "dtypes": dict(outcome.dtypes),
        "groups": [sorted(cards_of(g)) for g in outcome.groups],
        "pictures_in_flight": outcome.most_in_flight,
        "tile_vae": outcome.tile_vae,
        "traffic_bytes_per_step": outcome.traffic_bytes,
        "in_threads": outcome.in_threads,
        "modulation_once": outcome.mode.modulation_once,
        **estimates(outcome),
        "host_bytes": outcome.host.total_bytes,
        "host_cache_bytes": outcome.host.cache_bytes,
        "host_commit_bytes": outcome.host.commit_bytes,
        "host_pinned_bytes": outcome.host.pinned_bytes,
        "host_available_bytes": host.memory_bytes,
        "cuts": [vars(crossing) for crossing in outcome.crossings],
        "placement": placement(outcome, host),
        "gpus": [
            {name: getattr(gpu, name) for name in fields} | {"flops_per_step": int(gpu.flops)}
            for gpu in outcome.gpus
        ],
    }


def estimates(plan: Plan) -> dict[str, float]:
    return {
        "estimated_step_seconds": round(plan.step_seconds, 3),
        "estimated_picture_seconds": round(plan.picture_seconds, 2),
        "estimated_batch_seconds": round(plan.batch_seconds, 2),
    }


def runs(plan: Plan, host: Host) -> Iterator[tuple[str, str]]:
    """The placement, with a component's consecutive modules on one device as one entry."""
    entries = placement(plan, host).items()
    for (component, device), run in itertools.groupby(
        entries, lambda e: (e[0].split(".")[0], e[1])
    ):
        first, *rest = (path for path, _ in run)
        yield first + (f" to {rest[-1].removeprefix(component + '.')}" if rest else ""), device


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def host_text(memory: HostForecast) -> str:
    text = f"Host memory: an estimated {memory_text(memory.total_bytes)}"
    if memory.cache_bytes:
        text += f", of which {memory_text(memory.cache_bytes)} is file cache for streamed weights"
    if memory.available_bytes is not None:
        text += f"; {memory_text(memory.available_bytes)} is available"
    if memory.commit_bytes:
        size = memory_text(memory.commit_bytes)
        text += f". With the GPUs' memory, RAM and the page file must have room for {size}"
    return f"{text}."


def assumptions_text(host: Host) -> str:
    """The link and the host memory that a plan rests on."""
    is_real = host.backend != "cuda" or all(card.uuid for card in host.cards)
    slowest = min(card.host_bytes_per_second for card in host.cards)
    parts = [f"{slowest / 1e9:.3g} GB/s from the host"]
    if len(host.cards) > 1:
        between = host.collective_speed(card.index for card in host.cards)
        parts.append(f"{between / 1e9:.3g} GB/s between GPUs")
    speeds = ", ".join(parts)
    if is_real:
        link = f"{speeds} ({'measured' if host.measured else 'assumed'})"
    else:
        link = f"{host.link_name} assumed, with {speeds}"
    memory = "assumed to be enough (see --assume-ram)"
    if host.memory_bytes is not None:
        memory = f"{memory_text(host.memory_bytes)} free"
    text = f"Link: {link}. Host memory: {memory}."
    if host.system == "windows" and not is_real:
        text = f"On Windows. {text}"
    if is_real or not any(card.name.startswith(("RTX", "Assumed")) for card in host.cards):
        return text
    cap_gib = max(1, (host.cards[0].total_bytes - DESKTOP_BYTES) // GIB)
    return (
        f"{text} If a card also drives your monitor, the desktop takes up to "
        f"{memory_text(DESKTOP_BYTES)} of it: plan with --cap {host.cards[0].index}={cap_gib}GiB."
    )


def as_text(planner: Planner, outcome: Plan | str, *, blocks: bool = False) -> str:
    """The verdict comes first. ``blocks`` adds where each module goes."""
    host, assumptions = planner.host, assumptions_text(planner.host)
    if isinstance(outcome, str):
        return _paragraphs(
            [f"Does not fit. {outcome}", Advice(planner, None).int8_text], [assumptions]
        )
    plan, advice, comparison = outcome, Advice(planner, outcome), Comparison(planner, outcome)
    estimate = (
        f"Estimated: {step_text(plan.step_seconds)} a step, "
        f"{seconds_text(plan.picture_seconds)} for one picture, "
        f"{seconds_text(plan.batch_seconds)} each in a batch."
    )
    verdict = f"Fits. Strategy: {plan.strategy}. {plan.reason}"
    return _paragraphs(
        [
            verdict,
            _tiles_text(planner, plan),
            estimate,
            comparison.gain_text(plan),
            advice.int8_text,
        ],
        [assumptions, *plan.notes, *advice.notes],
        [_gpus_table(plan, host), host_text(plan.host), _precision_text(plan), _traffic_text(plan)],
        [comparison.as_text()],
        _blocks_lines(plan, host) if blocks else [],
    )


def _tiles_text(planner: Planner, plan: Plan) -> str:
    work = planner.work
    if work.tiles == 1:
        return ""
    return (
        f"It takes {work.tiles} tiles of {work.width}x{work.height}, and an estimated "
        f"{seconds_text(work.tiles * plan.batch_seconds)} for all. Each tile counts as a picture."
    )


def _paragraphs(*paragraphs: Sequence[str]) -> str:
    return "\n\n".join(filter(None, ("\n".join(filter(None, lines)) for lines in paragraphs)))


def _gpus_table(plan: Plan, host: Host) -> str:
    total_flops = sum(gpu.flops for gpu in plan.gpus) / len(plan.groups)
    rows = [["GPU", "name", "weights", "peak", "workspace", "budget", "share of a step", "holds"]]
    for gpu in plan.gpus:
        sizes = gpu.weights_bytes, gpu.peak_bytes, gpu.workspace_bytes, gpu.budget_bytes
        name, share = host.card(gpu.index).name, f"{gpu.flops / total_flops:.0%}"
        held = ", ".join(name for name, size in gpu.component_bytes.items() if size)
        rows.append([str(gpu.index), name, *map(memory_text, sizes), share, held])
    return table(rows)


def _precision_text(plan: Plan) -> str:
    usual = statistics.mode(plan.dtypes.values())
    others = (f", {name} {dtype}" for name, dtype in plan.dtypes.items() if dtype != usual)
    return f"Precision: {usual}{''.join(others)}."


def _traffic_text(plan: Plan) -> str:
    way = ", through host memory" if plan.transport in ("threads", "pipes") else ""
    size = transfer_text(plan.traffic_bytes)
    return f"Between GPUs: {size} a step{way}." if plan.traffic_bytes else ""


def _blocks_lines(plan: Plan, host: Host) -> list[str]:
    cuts = (
        f"Cut before {c.piece}: GPU {c.source} to {c.target}, {transfer_text(c.size_bytes)} a step."
        for c in plan.crossings
    )
    return [table([("modules", "device"), *runs(plan, host)]), *cuts]


def link_bytes(plan: Plan) -> dict[str, int]:
    """Bytes a step over each link of the first group. Ranks exchange round a ring."""
    homes = [rank.home for rank in plan.groups[0]]
    if len(homes) > 1:
        ring = zip(homes, [*homes[1:], homes[0]], strict=True)
        return {f"{source}>{target}": plan.traffic_bytes // len(homes) for source, target in ring}
    links = {f"{cut.source}>{cut.target}": cut.size_bytes for cut in plan.crossings}
    if plan.crossings:  # the prediction goes home
        links[f"{plan.crossings[-1].target}>{homes[0]}"] = plan.traffic_bytes - sum(links.values())
    return links


class Comparison:
    """Each strategy's estimate for one request, beside that for the fastest card alone."""

    def __init__(self, planner: Planner, chosen: Plan | None) -> None:
        self._host = planner.host
        self._prefer = planner.hardware.prefer
        self._one_card = planner.on_one_card()
        self.outcomes = planner.compare()
        if chosen:  # by name it would get every card, and auto may have found a better way
            self.outcomes[chosen.strategy] = chosen

    def gain(self, plan: Plan) -> float | None:
        """In the time that `auto` aims to cut. None if one card cannot run the job."""
        alone = self._one_card
        return alone.seconds(self._prefer) / plan.seconds(self._prefer) if alone else None

    def gain_text(self, plan: Plan) -> str:
        if len(self._host.cards) == 1:
            return ""
        if not self._one_card:
            return "It would not run on one GPU."
        (card,) = cards_of(self._one_card.groups[0])
        tiles = ", with the VAE in tiles" if self._one_card.tile_vae else ""
        return (
            f"An estimated {self.gain(plan):.2f}x the speed of GPU {card} alone, which would take "
            f"{seconds_text(self._one_card.seconds(self._prefer))} a picture{tiles}."
        )

    def cells(self, plan: Plan) -> tuple[str, ...]:
        """One for each of HEADINGS."""
        gain = self.gain(plan)
        times = map(seconds_text, (plan.picture_seconds, plan.batch_seconds))
        first = (f"{gain:.2f}x" if gain else "-") + (", tiled" if plan.tile_vae else "")
        return first, step_text(plan.step_seconds), *times

    @property
    def basis(self) -> str:
        source = "measured on these GPUs" if self._host.measured else "assumed"
        corrected = ", and corrected by earlier jobs" if self._host.corrections else ""
        text = f"Times are estimates, from speeds that are {source}{corrected}."
        if len(self._host.cards) > 1:
            text += " In the table, each strategy but the chosen one has every GPU that it can use."
        if any(isinstance(plan, Plan) and plan.tile_vae for plan in self.outcomes.values()):
            text += " Tiles change the picture, so auto takes them only if nothing else fits."
        return text

    def as_text(self) -> str:
        if len(self._host.cards) == 1:
            return ""
        outcomes = self.outcomes.items()
        rows = [(name, *self.cells(plan)) for name, plan in outcomes if isinstance(plan, Plan)]
        refusals = [f"{name}: {reason}" for name, reason in outcomes if isinstance(reason, str)]
        figures = table([("strategy", *HEADINGS), *rows])
        return "\n".join([figures, *refusals, self.basis])

    def as_json(self, chosen: Plan) -> dict[str, Any]:
        return {
            "gain_over_one_gpu": self._rounded_gain(chosen),
            "strategies": {name: self._entry(outcome) for name, outcome in self.outcomes.items()},
        }

    def _entry(self, outcome: Plan | str) -> dict[str, Any]:
        if isinstance(outcome, str):
            return {"fits": False, "reason": outcome}
        return {
            "fits": True,
            "tile_vae": outcome.tile_vae,
            "gain_over_one_gpu": self._rounded_gain(outcome),
            **estimates(outcome),
        }

    def _rounded_gain(self, plan: Plan) -> float | None:
        gain = self.gain(plan)
        return gain and round(gain, 2)
