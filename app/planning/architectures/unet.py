"""The SDXL UNet. A unit is a resnet with its attention, and the resampler that follows."""

from dataclasses import dataclass
from typing import Any

from app.checkpoints import Stack
from app.planning.graph import Count, Piece, Step, Unit, Workload, conv, linear, norm, resnet


@dataclass(frozen=True)
class _Layer:
    block: str
    index: int
    inputs: int  # channels, with the skip connection's
    outputs: int
    depth: int  # transformer layers
    level: int
    resampler: str = ""


@dataclass(frozen=True)
class _Skip:
    maker: int
    size_bytes: int
    is_output: bool = False  # and so the next unit's input too


def _per_level(value: Any, level: int) -> Any:
    return value[level] if isinstance(value, (list, tuple)) else value


def _layers(config: Any) -> list[_Layer]:
    widths, last = config["block_out_channels"], len(config["block_out_channels"]) - 1
    depths = config.get("transformer_layers_per_block", 1)
    per_block = config.get("layers_per_block", 2)
    layers, skips, channels = [], [widths[0]], widths[0]
    for level, (kind, width) in enumerate(zip(config["down_block_types"], widths, strict=True)):
        for index in range(count := _per_level(per_block, level)):
            depth = _per_level(_per_level(depths, level), index) * ("CrossAttn" in kind)
            resampler = "downsamplers.0" if index == count - 1 and level < last else ""
            layers.append(
                _Layer(f"down_blocks.{level}", index, channels, width, depth, level, resampler)
            )
            skips += [width] * (2 if resampler else 1)
            channels = width
    middle = config.get("mid_block_type", "UNetMidBlock2DCrossAttn")
    if middle:
        depth = _per_level(_per_level(depths, last), 0) * ("CrossAttn" in middle)
        layers.append(_Layer("mid_block", 0, channels, channels, depth, last))
    for position, kind in enumerate(config["up_block_types"]):
        level = last - position
        reverse = config.get("reverse_transformer_layers_per_block")
        level_depths = reverse[position] if reverse else _per_level(depths, level)
        for index in range(count := _per_level(per_block, level) + 1):
            depth = _per_level(level_depths, index) * ("CrossAttn" in kind)
            resampler = "upsamplers.0" if index == count - 1 and level else ""
            inputs = channels + skips.pop()
            channels = widths[level]
            layers.append(
                _Layer(f"up_blocks.{position}", index, inputs, channels, depth, level, resampler)
            )
    return layers


def _attention(width: int, text_width: int, depth: int) -> Count:
    projections = 4 * linear(width, width, bias=False) + 2 * linear(text_width, width, bias=False)
    feed_forward = linear(width, 8 * width) + linear(4 * width, width)
    layer = 3 * norm(width) + projections + 2 * linear(width, width) + feed_forward
    return norm(width) + 2 * linear(width, width) + depth * layer


def step(stack: Stack, work: Workload, size: int, ranks: int) -> Step:
    """``size`` is the bytes of one activation. Two ranks take a half of guidance each."""
    config, graph = stack.networks["unet"].config, Step()
    batch = 2 // ranks if work.guided else 1
    base, text_width = config["block_out_channels"][0], config["cross_attention_dim"]
    time_width, text = config.get("time_embedding_dim") or 4 * base, stack.text_tokens

    def area(level: int) -> int:
        scale = stack.vae_scale * 2**level
        return batch * -(-work.width // scale) * -(-work.height // scale)

    layers = _layers(config)
    skips = [_Skip(0, area(0) * base * size)]
    attending = []
    for unit, layer in enumerate(layers):
        w, pixels = layer.outputs, area(layer.level)
        paths, count = [f"resnets.{layer.index}"], resnet(layer.inputs, w, time_width)
        largest = count
        if layer.block == "mid_block" and layer.depth:
            paths, count = [*paths, "resnets.1"], 2 * count
        flops = 2 * pixels * count.matrices
        lora = work.loras.get(f"{layer.block}.{paths[0]}")  # it triples a layer's output
        working = pixels * max(
            3 * layer.inputs, layer.inputs + 3 * w, bool(lora) * (2 * layer.inputs + 3 * w)
        )
        if layer.depth:
            attending.append(unit)
            paths.append(f"attentions.{layer.index}")
            attention = _attention(w, text_width, layer.depth)
            count += attention
            largest = max(largest, attention, key=lambda call: call.total)
            for_text = 2 * layer.depth * text_width * w
            flops += 2 * pixels * (attention.matrices - for_text) + 2 * batch * text * for_text
            flops += 4 * layer.depth * pixels * (pixels // batch + text) * w
            # The feed-forward layer widens eightfold, then gates.
            working = max(working, pixels * w * (30 if lora and lora.on_mlp else 22))
        next_level = layer.level + {"d": 1, "u": -1, "": 0}[layer.resampler[:1]]
        widest = pixels * (layer.inputs + w)
        if layer.resampler:
            widest = max(widest, (max(pixels, area(next_level)) + area(next_level)) * w)
            paths.append(layer.resampler)
            count += conv(w, w)
            flops += 18 * area(next_level) * w * w
            working = max(working, (2 * pixels + 2 * area(next_level)) * w)
        graph.convolution_bytes = max(graph.convolution_bytes, widest * size)
        modules = tuple(f"{layer.block}.{path}" for path in paths)
        pieces = [Piece("unet", modules, count, is_block=True, largest_call=largest)]
        if unit == 0:
            pieces.insert(0, _stem(config, base, time_width))
        if unit == len(layers) - 1:
            head = norm(base) + conv(base, config.get("out_channels", 4))
            pieces.append(Piece("unet", ("conv_norm_out", "conv_out"), head))
        graph.add(Unit(tuple(pieces), flops), working * size)
        output = area(next_level) * w * size
        if layer.block.startswith("up"):
            _join_skip(graph, layers, unit, skips.pop())
        if layer.block.startswith("down"):
            if layer.resampler:
                skips.append(_Skip(unit, pixels * w * size))
            skips.append(_Skip(unit, output, is_output=True))
        elif unit + 1 < len(layers) and layers[unit + 1].block != layer.block:
            # The UNet keeps a block's input meanwhile, and routing keeps its copy as long.
            graph.hold(output, [unit], unit + 1, _block_end(layers, unit + 1))
            graph.hold(output, [unit + 1], unit + 1, _block_end(layers, unit + 1), maker=unit)
        elif unit + 1 < len(layers):
            graph.hand_over(output, unit, unit + 1)
    end, prompt = len(layers), batch * text * text_width * size
    graph.input_bytes = 2 * prompt + 40 * area(0) * size
    graph.hold(graph.input_bytes, [0], 0, end)
    graph.hold(prompt, attending, 0, end - 1, maker=0)
    graph.hand_over(area(0) * 4 * size, end - 1, 0)
    graph.exchanged_bytes, graph.exchanges = area(0) * 4 * size, 1
    return graph


def _stem(config: Any, base: int, time_width: int) -> Piece:
    count = conv(config.get("in_channels", 4), base) + 2 * linear(time_width, time_width)
    count += linear(base, time_width)
    count += linear(config["projection_class_embeddings_input_dim"], time_width)
    if guidance_width := config.get("time_cond_proj_dim"):
        count += linear(guidance_width, base, bias=False)
    return Piece("unet", ("conv_in", "time_embedding", "add_embedding"), count)


def _block_end(layers: list[_Layer], unit: int) -> int:
    return max(i for i, layer in enumerate(layers) if layer.block == layers[unit].block)


def _join_skip(graph: Step, layers: list[_Layer], taker: int, skip: _Skip) -> None:
    """An up block fetches all of its skip connections as it starts, and drops them as it ends."""
    maker, end = skip.maker, _block_end(layers, taker)
    graph.hold(skip.size_bytes, [maker], maker + 1, end)
    if skip.is_output:  # a card keeps its copy for as long as the original lives
        graph.hold(skip.size_bytes, [maker + 1, taker], maker + 1, end, maker=maker)
    else:
        graph.hold(skip.size_bytes, [taker], taker - layers[taker].index, end, maker=maker)
