"""The text encoders. CLIP stays whole; T5 may be cut between blocks."""

from app.checkpoints import Part
from app.planning.graph import Count, Piece, Unit, linear, norm


def encoder(name: str, part: Part, tokens: int) -> tuple[list[Unit], int]:
    """Its units, and the most activations that are alive at once."""
    return (_t5 if part.class_name == "T5EncoderModel" else _clip)(name, part, tokens)


def _clip(name: str, part: Part, tokens: int) -> tuple[list[Unit], int]:
    config = part.config
    width, inner = config.get("hidden_size", 512), config.get("intermediate_size", 2048)
    positions, depth = (
        config.get("max_position_embeddings", 77),
        config.get("num_hidden_layers", 12),
    )
    projected = part.class_name == "CLIPTextModelWithProjection"
    inside = "text_model." if projected else ""
    layer = 4 * linear(width, width) + 2 * norm(width) + linear(width, inner) + linear(inner, width)
    embeddings = linear(config.get("vocab_size", 49408) + positions, width, bias=False)
    head, head_paths = norm(width), [f"{inside}final_layer_norm"]
    if projected:
        head += linear(width, config.get("projection_dim", 512), bias=False)
        head_paths.append("text_projection")
    pieces = (
        Piece(name, (f"{inside}embeddings",), embeddings),
        *(Piece(name, (f"{inside}encoder.layers.{i}",), layer) for i in range(depth)),
        Piece(name, tuple(head_paths), head),
    )
    flops = 2 * positions * depth * layer.matrices
    return [Unit(pieces, flops)], positions * (3 * inner + (depth + 4) * width)


def _t5(name: str, part: Part, tokens: int) -> tuple[list[Unit], int]:
    config = part.config
    width, inner, heads = config["d_model"], config["d_ff"], config["num_heads"]
    # As in transformers, the derived key wins. Some copies of Flux's T5 have only that one.
    gates = 2 if config.get("is_gated_act", "gated" in config.get("feed_forward_proj", "")) else 1
    divisible = 4 * width * heads * config["d_kv"] + (gates + 1) * width * inner
    block = Count(divisible + 2 * width, divisible, divisible, float32=width * inner)
    bias = linear(config.get("relative_attention_num_buckets", 32), heads, bias=False, split="row")
    embeddings = linear(config["vocab_size"], width, bias=False)
    units = [Unit((Piece(name, ("shared", "encoder.embed_tokens"), embeddings),))]
    for index in range(config["num_layers"]):
        pieces = [Piece(name, (f"encoder.block.{index}",), block if index else block + bias)]
        if index == config["num_layers"] - 1:
            pieces.append(Piece(name, ("encoder.final_layer_norm",), Count(width)))
        units.append(Unit(tuple(pieces), 2 * tokens * divisible))
    # The position bias exists twice in attention, the second time with the mask.
    return units, tokens * (2 * heads * tokens + 4 * inner + 4 * width)
