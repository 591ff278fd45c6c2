"""What the user is told of what a plan gives up, and of what to do if there is none."""

from collections.abc import Iterator, Sequence

from shardstudio.checkpoints import catalog
from shardstudio.errors import DoesNotFit
from shardstudio.planning.cost import timing
from shardstudio.planning.cost.footprint import Footprint
from shardstudio.planning.plan import Arrangement, Group, HostForecast
from shardstudio.planning.strategies import STAGES
from shardstudio.settings import COMPONENT_LABELS, Hardware, setting_text
from shardstudio.units import GIB, memory_text, seconds_text, transfer_text

_NOTICEABLE_SECONDS = 0.05
_HEAVY_BYTES = 4 * GIB  # in each step, which the host must also find room for
_MUCH_SMALLER = 0.75


def plan_notes(
    footprints: Sequence[Footprint], group: Group, tiled: bool, memory: HostForecast
) -> Iterator[str]:
    footprint = footprints[0]
    if tiled:
        yield "The VAE works in tiles, which is a little slower and changes the picture slightly."
    yield from _once_notes(footprint, group[0])
    yield from _block_notes(footprints, group)
    if memory.fits and memory.available_bytes and memory.total_bytes > memory.available_bytes:
        in_steps = memory.private_bytes + memory.step_cache_bytes > memory.available_bytes
        cost = "again and again, which is much slower" if in_steps else "for each new prompt"
        yield (
            f"The plan wants {memory_text(memory.total_bytes)} of host memory and "
            f"{memory_text(memory.available_bytes)} is available, so streamed weights will be "
            f"read from the disk {cost}. Close other programs to avoid that."
        )
    yield from _format_notes(footprint)
    if footprint.cache_threshold:
        yield "First-block caching skips most of some steps, which changes the picture."


def _format_notes(footprint: Footprint) -> Iterator[str]:
    stack, chosen = footprint.stack, footprint.weights.chosen
    packed = {n: p.quantised.format.title for n, p in stack.networks.items() if p.quantised}
    if packed:
        listed = ", ".join(f"{COMPONENT_LABELS[name]} ({title})" for name, title in packed.items())
        yield f"These stay quantised, and are unpacked layer by layer: {listed}."
    if chosen.setting and stack.denoiser in packed:
        yield f"{setting_text(chosen.setting)} has no effect, as this model is quantised already."
    elif chosen.note:
        yield chosen.note


def _once_notes(footprint: Footprint, rank: Arrangement) -> Iterator[str]:
    text = (p for unit in footprint.text for p in unit.pieces if p.name in rank.streamed)
    sizes = {
        "text encoders": sum(map(footprint.weights.streamed_bytes, text)),
        "modulation layers": sum(map(footprint.weights.modulation_file_bytes, footprint.pieces)),
    }
    if parts := [f"{name} ({memory_text(size)})" for name, size in sizes.items() if size]:
        seconds = timing.prompt_seconds(footprint, rank)
        yield (
            f"The {' and the '.join(parts)} stay in host memory and stream through a GPU, which "
            f"takes an estimated {seconds_text(seconds)} for each new prompt."
        )


def _block_notes(footprints: Sequence[Footprint], group: Group) -> Iterator[str]:
    def size_bytes(footprint: Footprint, rank: Arrangement) -> int:
        blocks = (p for p in footprint.pieces if p.is_block and p.name in rank.streamed)
        return sum(map(footprint.weights.streamed_bytes, blocks))

    ranks = list(zip(footprints, group, strict=True))
    if not (most_bytes := max(size_bytes(*rank) for rank in ranks)):
        return
    size = memory_text(most_bytes)
    start = f"Some denoiser blocks ({size}) stay in host memory and stream through a GPU"
    delay = max(timing.streaming_delay(*rank) for rank in ranks)
    stack = footprints[0].stack
    if delay < _NOTICEABLE_SECONDS:
        yield f"{start} while the others compute, which costs little time."
    else:
        yield f"{start}, which adds an estimated {seconds_text(delay)} to each step."
        if not (footprints[0].weights.chosen.setting or stack.networks[stack.denoiser].quantised):
            yield f"With {setting_text('fp8')}, less would stream, but the picture would change."
    is_heavy = delay >= _NOTICEABLE_SECONDS or most_bytes > _HEAVY_BYTES
    if is_heavy and (smaller := _smaller_models(footprints[0])):
        yield f"A quantised Flux would stream less. As the model, try {' or '.join(smaller)}."


def _smaller_models(footprint: Footprint) -> list[str]:
    stack, weights = footprint.stack, footprint.weights
    pieces = (piece for piece in footprint.pieces if piece.component == stack.denoiser)
    own_bytes = sum(weights.file_bytes(p) + weights.modulation_file_bytes(p) for p in pieces)
    return [
        f'"{entry.title}" ({entry.name}, {transfer_text(file.size_bytes)})'
        for entry in catalog.CATALOG.values()
        if entry.kind == stack.kind and (file := entry.files.get(stack.denoiser))
        if file.size_bytes < _MUCH_SMALLER * own_bytes
    ]


def ways_to_more_room(hardware: Hardware) -> str:
    remedies = ["Add a GPU", "close other programs that use one"]
    if hardware.cap:
        remedies.append(f"raise {setting_text('cap')}")
    if hardware.pin:
        remedies.append(f"clear {setting_text('pin')}")
    return f"{', or '.join(remedies)}."


def host_shortfall(forecasts: list[HostForecast], hardware: Hardware) -> DoesNotFit:
    least = min(forecasts, key=lambda forecast: forecast.private_bytes)
    remedies = ["Close other programs", "raise the container's memory limit"]
    if hardware.strategy not in ("auto", STAGES.name):
        remedies.append("use the stages strategy, which needs one process")
    if hardware.fp8:
        fp8 = setting_text("fp8")
        remedies.append(f"switch {fp8} off, so that streamed weights stay in their files")
    return DoesNotFit(
        f"The GPUs have room, but the workers need {memory_text(least.private_bytes)} of host "
        f"memory and {memory_text(least.available_bytes or 0)} is available, so they would be "
        f"killed. {', or '.join(remedies)}."
    )
