"""What a network was seen to need when it ran on shapes alone, as plain data."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardstudio.checkpoints import Stack
from shardstudio.planning.cost.graph import Count

# Settings that change values or record a file's history, but change no tensor's shape.
_SHAPELESS = re.compile(
    r"^_|dropout|_eps$|_epsilon$|^initializer_|_token_id$|^rope_|_version$|^(torch_)?dtype$"
    r"|^(architectures|model_type|output_past|use_cache|max_window_layers|tie_word_embeddings)$"
    r"|^(is_encoder_decoder|scale_decoder_outputs)$"
    r"|^(sample_size|force_upcast|scaling_factor|shift_factor|latents_mean|latents_std)$"
)


@dataclass(frozen=True, order=True)
class Design:
    """It decides a layout: the names and shapes of a network's weights."""

    class_name: str
    config_json: str


@dataclass(frozen=True, order=True)
class Subject:
    """One way to call one network. It decides a profile, at every size of picture."""

    class_name: str
    config_json: str
    dtype: str
    text_tokens: int = 0
    method: str = "__call__"
    residuals: tuple[str, ...] = ()  # the arguments that ControlNets fill


def config_json(config: Mapping[str, Any]) -> str:
    """The settings that can matter to a profile, in one spelling."""
    return json.dumps(_shaping(config), sort_keys=True)


def _shaping(config: Mapping[str, Any]) -> dict[str, Any]:
    shaping = {
        key: _shaping(value) if key.endswith("_config") and isinstance(value, Mapping) else value
        for key, value in config.items()
        if not _SHAPELESS.search(key)
    }
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if sections := rope.get("mrope_section"):  # how a head is shared between a picture's axes
        shaping["rope_parameters"] = {"rope_type": "default", "mrope_section": sections}
    return shaping


class Amount(NamedTuple):
    """Bytes or FLOPs, as a polynomial in the picture's tokens. Ranks share the second half."""

    fixed: float = 0.0
    linear: float = 0.0
    square: float = 0.0
    shared_fixed: float = 0.0
    shared_linear: float = 0.0
    shared_square: float = 0.0

    def at(self, tokens: int = 0, ranks: int = 1) -> float:
        whole = self.fixed + tokens * (self.linear + tokens * self.square)
        shared = self.shared_fixed + tokens * (self.shared_linear + tokens * self.shared_square)
        return whole + shared / ranks


Moments = tuple[Amount, ...]  # each is the largest at some size


def largest(moments: Moments, tokens: int = 0, ranks: int = 1) -> float:
    return max((moment.at(tokens, ranks) for moment in moments), default=0.0)


@dataclass(frozen=True)
class TracedPiece:
    """A ``graph.Piece`` that belongs to no component yet."""

    paths: tuple[str, ...]
    count: Count
    is_block: bool
    largest_call: Count


@dataclass(frozen=True)
class Linear:
    """The work of those of a unit's layers that can multiply in int8."""

    flops: Amount
    input_bytes: Amount
    largest_input_bytes: Moments


@dataclass(frozen=True)
class TracedUnit:
    pieces: tuple[TracedPiece, ...]
    flops: Amount
    attention_flops: Amount  # among those
    moved_bytes: Amount  # by the kernels that wait for memory
    working_bytes: Moments  # beyond the buffers that are alive as it starts
    linear: Linear


@dataclass(frozen=True)
class TracedBuffer:
    """A ``graph.Buffer``, with units and times counted from the network's first unit."""

    size_bytes: Amount
    units: tuple[int, ...]
    first: float
    last: float
    maker: int | None


@dataclass(frozen=True)
class Port:
    """A tensor that a call takes or returns."""

    name: str  # of the argument or the output's field, which may hold several tensors
    size_bytes: Amount
    units: tuple[int, ...]  # that read an input, or the one that makes an output
    taken_in_turn: bool = False  # by the denoiser's blocks, rather than by one run of them


@dataclass(frozen=True)
class Profile:
    patch: int  # the latents along one side of a token
    batch: int  # that it was traced with
    units: tuple[TracedUnit, ...]
    buffers: tuple[TracedBuffer, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    peak_bytes: Moments  # on one card, with the inputs
    convolution_bytes: Moments  # the input and output of a convolution
    exchanged_bytes: Amount  # that each rank all-reduces, if the weights are divided
    exchanges: int
    # A ControlNet whose control does not go through the VAE, or a text encoder that sees pictures.
    takes_pixels: bool


# Takes many subjects at once, since each request may have to start a process.
Profiles = Callable[[Sequence[Subject]], Sequence[Profile]]


@dataclass(frozen=True)
class StackProfiles:
    """They hold for every size of picture."""

    denoiser: Profile
    controlnets: Mapping[str, Profile]
    text_encoders: Mapping[str, Profile]
    encoding: Profile
    decoding: Profile


def stack_profiles(stack: Stack, dtypes: Mapping[str, str], profiles: Profiles) -> StackProfiles:
    def subject(name: str, **how: object) -> Subject:
        part = networks[name]
        return Subject(part.class_name, config_json(part.config), dtypes[name], **how)  # type: ignore[arg-type]

    networks, tokens = stack.trimmed().networks, stack.traced_tokens
    # First, since the denoiser is traced with the arguments that they give it.
    controlnets = profiles([subject(name, text_tokens=tokens) for name in stack.controlnets])
    residuals = tuple(sorted({port.name for net in controlnets for port in net.outputs}))
    encoding, decoding, denoiser, *text_encoders = profiles(
        [
            subject("vae", method="encode"),
            subject("vae", method="decode"),
            subject(stack.denoiser, text_tokens=tokens, residuals=residuals),
            *(subject(name, text_tokens=tokens) for name in stack.text_encoders),
        ]
    )
    return StackProfiles(
        denoiser,
        dict(zip(stack.controlnets, controlnets, strict=True)),
        dict(zip(stack.text_encoders, text_encoders, strict=True)),
        encoding,
        decoding,
    )
