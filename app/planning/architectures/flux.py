"""The Flux transformer and its ControlNets."""

import math
from collections.abc import Mapping
from typing import Any

from app.checkpoints import Stack
from app.checkpoints.lora_sizes import LoraSize
from app.planning.graph import BETWEEN, Count, Piece, Step, Unit, Workload, conv, linear


class _Shape:
    def __init__(self, config: Mapping[str, Any], image: int, text: int) -> None:
        self.config, self.image = config, image
        self.head = config.get("attention_head_dim", 128)
        self.width = self.head * config.get("num_attention_heads", 24)
        self.tokens = image + text + (config.get("num_mode") is not None)
        self.channels = config.get("in_channels", 64)
        self.text_width = config.get("joint_attention_dim", 4096)
        self.blocks = [
            *(("transformer_blocks", i) for i in range(config.get("num_layers", 19))),
            *(("single_transformer_blocks", i) for i in range(config.get("num_single_layers", 38))),
        ]

    def block(self, name: str) -> Count:
        w = self.width
        attention = 3 * linear(w, w, split="column") + Count(2 * self.head)
        mlp_in = linear(w, 4 * w, split="column")
        if name.startswith("single"):
            return (
                linear(w, 3 * w, split="row") + attention + mlp_in + linear(5 * w, w, split="row")
            )
        outputs = linear(w, w, split="row") + linear(4 * w, w, split="row")
        return 2 * (linear(w, 6 * w, split="row") + attention + mlp_in + outputs)

    def block_flops(self) -> float:
        return 24 * self.tokens * self.width**2 + 4 * self.tokens**2 * self.width

    def stem(self, component: str) -> Piece:
        w, config = self.width, self.config
        sources = [256, config.get("pooled_projection_dim", 768)]
        sources += [256] * bool(config.get("guidance_embeds"))
        count = sum((linear(size, w) + linear(w, w) for size in sources), Count())
        count += linear(self.text_width, w) + linear(self.channels, w)
        paths = ["x_embedder", "context_embedder", "time_text_embed"]
        if component != "transformer":
            paths.append("controlnet_x_embedder")
            count += linear(self.channels, w)
        if modes := config.get("num_mode"):
            paths.append("controlnet_mode_embedder")
            count += linear(modes, w, bias=False)
        if hint := config.get("conditioning_embedding_channels"):
            paths.append("input_hint_block")
            count += conv(3, 16) + 6 * conv(16, 16) + conv(16, hint)
        return Piece(component, tuple(paths), count)

    def working_bytes(self, name: str, size: int, ranks: int, lora: LoraSize | None) -> float:
        """The worst of a block's moments, each (whole, divided) in bytes a token and channel."""
        rotary = size + 12  # it computes in float32
        mlp = (12 if lora and lora.on_mlp else 8) * size  # a LoRA triples a layer's output
        moments: list[tuple[float, float]]
        if name.startswith("single"):
            joining = (6 if lora else 5) * size, 10 * size
            moments = [(3 * size, 7 * size + rotary), (3 * size, mlp), joining]
        else:
            # Image and text go through their MLPs in turn.
            larger = max(self.image, self.tokens - self.image) / self.tokens
            leaving = (5 + 3 * larger if lora else 5 + larger) * size, 4 * larger * size
            # The text's query, key and value outlive their joining with the image's.
            projected = (3 + 3 * (self.tokens - self.image) / self.tokens) * size
            moments = [(2 * size, projected + rotary), (5 * size, larger * mlp), leaving]
        return self.tokens * self.width * max(whole + part / ranks for whole, part in moments)


def step(stack: Stack, work: Workload, size: int, ranks: int) -> Step:
    """``size`` is the bytes of one activation."""
    patch = 2 * stack.vae_scale
    image, text = (work.width // patch) * (work.height // patch), stack.text_tokens
    graph = Step()
    passes = work.controls if len(stack.controlnets) == 1 else 1
    shapes = {
        name: _Shape(stack.networks[name].config, image, text)
        for name in (*stack.controlnets, "transformer")
    }
    spans = {
        name: _add_model(
            graph, name, shape, work, size, ranks, 1 if name == "transformer" else passes
        )
        for name, shape in shapes.items()
    }
    main, end = shapes["transformer"], len(graph.units)
    if any(
        kind.startswith("single") for name in stack.controlnets for kind, _ in shapes[name].blocks
    ):
        # A single block's output stays alive through its text, beside its sum with a residual.
        for unit, (kind, _) in zip(spans["transformer"], main.blocks, strict=True):
            if kind.startswith("single"):
                graph.hold(image * main.width * size, [unit], unit, unit)
    latents, prompt = image * main.channels * size, text * main.text_width * size
    hinted = "conditioning_embedding_channels"
    control = latents
    if any(shape.config.get(hinted) for shape in shapes.values()):
        control, graph.encodes = work.width * work.height * 3 * size, False
    # The latents, the prediction and a preview's guess. The VAE may widen each control to twice
    # its size, and the one in use is narrowed again.
    graph.input_bytes = prompt + 3 * latents + (2 * work.controls + 1) * control
    graph.hold(graph.input_bytes, [0], 0, end)
    graph.hand_over(latents, end - 1, 0)
    for name, span in spans.items():
        inputs = prompt + latents + (0 if name == "transformer" else control)
        graph.hold(inputs, [span[0]], span[0], span[-1], maker=0)  # the copies last for the call
    # The first control's residuals wait for the second's, which the same net may make.
    waiting_from = None
    if work.controls > 1:
        waiting_from = 0 if passes > 1 else spans[stack.controlnets[0]].stop
    for name in stack.controlnets:
        onward = spans["transformer"] if name == stack.controlnets[0] else None
        _add_residuals(
            graph,
            shapes[name],
            spans[name],
            main,
            onward,
            size,
            waiting_from,
            spans[stack.controlnets[0]],
        )
    return graph


def _add_model(
    graph: Step, name: str, shape: _Shape, work: Workload, size: int, ranks: int, passes: int
) -> range:
    first, w = len(graph.units), shape.width
    states = shape.tokens * w * size
    counts = {blocks: shape.block(blocks) for blocks in {blocks for blocks, _ in shape.blocks}}
    for position, (blocks, index) in enumerate(shape.blocks):
        pieces = [Piece(name, (f"{blocks}.{index}",), counts[blocks], is_block=True)]
        flops = shape.block_flops()
        if name != "transformer":
            head = blocks.replace("transformer_", "")
            pieces.append(Piece(name, (f"controlnet_{head}.{index}",), linear(w, w)))
            flops += 2 * shape.image * w * w
        if position == 0:
            pieces.insert(0, shape.stem(name))
        if name == "transformer" and position == len(shape.blocks) - 1:
            outputs = shape.config.get("out_channels") or shape.channels
            pieces.append(
                Piece(name, ("norm_out", "proj_out"), linear(w, 2 * w) + linear(w, outputs))
            )
        lora = work.loras.get(f"{blocks}.{index}") if name == "transformer" else None
        unit = graph.add(
            Unit(tuple(pieces), passes * flops), shape.working_bytes(blocks, size, ranks, lora)
        )
        if position:
            graph.hand_over(passes * states, unit - 1, unit)
        graph.exchanged_bytes += passes * states * (1 if blocks.startswith("single") else 2)
        graph.exchanges += passes * (2 if blocks.startswith("single") else 6)
    span = range(first, len(graph.units))
    tables = 2 * shape.tokens * shape.head * 4
    graph.hold(tables + w * size, [first], span[0], span[-1])
    graph.hold(tables + w * size, span, span[0], span[-1], maker=first)
    return span


def _add_residuals(
    graph: Step,
    net: _Shape,
    span: range,
    main: _Shape,
    main_span: range | None,
    size: int,
    waiting_from: int | None,
    first_span: range,
) -> None:
    """``main_span`` is None for a second net, whose residuals are added to the first's."""
    residual, end = net.image * net.width * size, len(graph.units)
    repeats = net.config.get("conditioning_embedding_channels") is not None
    for position, (blocks, index) in enumerate(net.blocks):
        unit = span[position]
        graph.hold(
            residual, [unit], unit + BETWEEN, span[-1] + BETWEEN
        )  # the block's output, kept for its head
        # At the net's end each residual exists twice, before and after scaling.
        graph.hold(2 * residual, [unit], span[-1] + BETWEEN, span[-1] + BETWEEN)
        if main_span is None:
            graph.hold(
                residual, [first_span[position]], span[-1] + BETWEEN, span[-1] + BETWEEN, maker=unit
            )
            continue
        # The pipeline still holds the last step's residuals while the next ones are made.
        graph.hold(residual, [unit], 0, end)
        if waiting_from is not None:
            graph.hold(residual, [unit], waiting_from, main_span[0] - BETWEEN)
        made = sum(name == blocks for name, _ in net.blocks)
        takers = [main_span[i] for i, (name, _) in enumerate(main.blocks) if name == blocks]
        interval = math.ceil(len(takers) / made)
        if repeats and not blocks.startswith("single"):
            takers = takers[index::made]
        else:
            takers = takers[index * interval : (index + 1) * interval]
        graph.hold(residual, takers, main_span[0], main_span[-1], maker=unit)


def add_block_cache(graph: Step, stack: Stack, work: Workload, size: int) -> None:
    """First-block caching keeps the first block's change and output, and the rest's change."""
    config, patch = stack.networks["transformer"].config, 2 * stack.vae_scale
    shape = _Shape(config, (work.width // patch) * (work.height // patch), stack.text_tokens)
    states, end = shape.image * shape.width * size, len(graph.units)
    graph.hold(2 * states, [end - len(shape.blocks)], 0, end)
    graph.hold(states, [end - 1], 0, end)
