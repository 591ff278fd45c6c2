"""Builds each network empty, then sends each weight from its file to its device."""

import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from app.checkpoints import Part
from app.errors import ModelError
from app.planning.storage import PLAIN, Storage
from app.worker import offload, virtual, weights
from app.worker.storage import kept_dtype
from app.worker.upload import Slices, joined_shape, upload


@dataclass(frozen=True)
class Spot:
    """Where and how the tensors of a module are kept."""

    device: torch.device
    dtype: torch.dtype
    storage: Storage = PLAIN
    streamed: bool = False
    narrowed_on_host: bool = False  # a streamed weight is kept as a private copy in its storage
    published: torch.dtype | None = None  # in which random weights stream, as a file's would


Shard = Callable[[str, torch.Tensor], Slices]


def owner_path(key: str, paths: Container[str]) -> str:
    """The longest of the module paths that a tensor's name lies under, or else ""."""
    while key and key not in paths:
        key = key.rpartition(".")[0]
    return key


def build(part: Part) -> Any:
    """The network with its parameters on the meta device."""
    config = {key: value for key, value in part.config.items() if not key.startswith("_")}
    if config.get("quantization_config"):
        raise ModelError(
            f"The {part.class_name} is quantised, which is not supported. Use its bf16 release; "
            "--fp8 halves the denoiser's memory."
        )
    with init_empty_weights(include_buffers=False):
        if hasattr(diffusers, part.class_name):
            model = getattr(diffusers, part.class_name).from_config(config)
        else:
            cls = getattr(transformers, part.class_name)
            model = cls(cls.config_class(**config))
    if part.class_name == "T5EncoderModel":  # building on meta unties them
        model.encoder.embed_tokens.weight = model.shared.weight
    return model.eval().requires_grad_(False)


def fill(
    name: str, part: Part, model: Any, spot_of: Callable[[str], Spot], shard: Shard | None = None
) -> Iterator[int]:
    """Load the weights, yielding each one's bytes. A part without a source gets random ones."""
    tensors = weights.read(name, part, model) if part.source else None
    names: dict[nn.Parameter, list[str]] = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(key)
    kept_wide = getattr(model, "_keep_in_fp32_modules", None) or ()
    for empty, keys in names.items():
        spot = spot_of(keys[0])
        dtype = kept_dtype(spot.storage, empty, spot.dtype)
        if dtype == torch.float16 and any(step in kept_wide for step in keys[0].split(".")):
            dtype = torch.float32
        values = empty if tensors is None else _find(tensors, keys, empty, part)
        slices = shard(keys[0], values) if shard else [values]
        # Vectors are small, and diffusers writes a LoRA's norm weights into them.
        stands_in = spot.streamed and empty.dim() > 1
        if stands_in:
            slices = _for_streaming(slices, spot, dtype)
            values = offload.stand_in(slices, dtype)
        elif tensors is None:
            values = _random(joined_shape(slices), spot.device, spot.dtype).to(dtype)
        else:
            values = upload(slices, spot.device, dtype)
        parameter = nn.Parameter(values, requires_grad=False)
        for key in keys:
            path, _, attribute = key.rpartition(".")
            layer = model.get_submodule(path)
            layer._parameters[attribute] = parameter
            if stands_in:
                offload.keep_on_host(layer, attribute, slices)
        yield parameter.nbytes
    saved = model.state_dict().keys()
    for key, buffer in model.named_buffers():
        spot = spot_of(key)
        if tensors is not None and key in saved and buffer.is_floating_point():
            # Statistics, such as those of klein's VAE. Left as built, they give a wrong picture.
            buffer = _find(tensors, [key], buffer, part).to(spot.dtype, copy=True)
        path, _, attribute = key.rpartition(".")
        model.get_submodule(path)._buffers[attribute] = buffer.to(spot.device)


def _for_streaming(slices: Slices, spot: Spot, dtype: torch.dtype) -> Slices:
    """Views of the file, which cost no private memory, or else a narrow copy."""
    if slices[0].is_meta:
        sent = dtype if spot.narrowed_on_host else spot.published or dtype
        return [_shared_random(joined_shape(slices), spot.dtype, sent)]
    if spot.narrowed_on_host and slices[0].dtype != dtype:
        return [upload(slices, spot.device, dtype)]  # half as much then travels in each step
    return slices


def _find(
    tensors: weights.Tensors, keys: list[str], empty: torch.Tensor, part: Part
) -> torch.Tensor:
    assert part.source is not None
    values = next((tensors[key] for key in keys if key in tensors), None)
    if values is None or values.shape != empty.shape:
        found = (
            "is missing"
            if values is None
            else f"is {tuple(values.shape)}, not {tuple(empty.shape)}"
        )
        raise ModelError(
            f"{part.source.name} does not match the configuration of its {part.class_name}: "
            f"{keys[0]} {found}. Download it again, or for a single file give a matching base."
        )
    return values


def _random(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Small enough that activations stay finite through any depth."""
    values = torch.empty(shape, device=device, dtype=dtype)
    if virtual.machine.weightless:
        return values  # never touched, so streamed weights take no host memory either
    bound = (shape[1:].numel() if len(shape) > 1 else 100) ** -0.5
    return values.uniform_(-bound, bound)


@functools.cache
def _shared_random(shape: torch.Size, drawn_in: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    """Streamed random weights have no file to stay in, so those of one shape are one tensor."""
    return _random(shape, torch.device("cpu"), drawn_in).to(dtype)


def helper(part: Part) -> Any:
    """A tokenizer or a scheduler."""
    if part.class_name.endswith("Scheduler") and hasattr(diffusers, part.class_name):
        return getattr(diffusers, part.class_name).from_config(dict(part.config))
    assert part.source is not None
    folder = part.source.path(part.files[0]).parent
    try:
        cls = getattr(transformers, part.class_name)
        if not issubclass(cls, transformers.PreTrainedTokenizerBase):
            raise TypeError(part.class_name)
        tokenizer = cls.from_pretrained(
            folder, local_files_only=True, model_max_length=part.config.get("model_max_length", 512)
        )
        tokenizer.chat_template = tokenizer.chat_template or part.config.get("chat_template")
        return tokenizer
    except Exception as error:
        raise ModelError(
            f"The {folder.name} of {part.source.name} cannot be loaded ({type(error).__name__}). "
            "Download or copy the model again."
        ) from error
