"""What ``--int8`` and ``--fp8`` do to real weights: those of flan-t5-base's and SAM's encoders.

``python -m benchmarks.int8_error PHOTO...`` downloads both, and runs on the CPU in float32. Neither
is an image model, so this says how exact the arithmetic is, and not how a picture looks.
"""

import copy
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image
from torch import nn

from shardstudio.checkpoints.formats.header import Recipe
from shardstudio.planning.report import table
from shardstudio.runtime.weights.int8 import Int8, rounded

PROMPTS = (
    "a stone cottage by a lake at dawn, mist over the water, 35 mm photograph",
    "portrait of an old fisherman mending a net, window light, shallow depth of field",
    'a bakery\'s shop front with the sign "Fresh Bread", watercolour',
    "an isometric cutaway of a lighthouse, with a spiral stair and three small rooms",
)
Product = Callable[[torch.Tensor], torch.Tensor]


def _int8(layer: nn.Linear) -> Product:
    return functools.partial(rounded(layer.weight).linear, bias=layer.bias)


def _unrotated(layer: nn.Linear) -> Product:
    weight = Int8.empty(layer.weight.shape, layer.weight.device, Recipe("int8_tensorwise"))
    weight.fill(lambda rows: layer.weight[rows.start : rows.stop])
    return functools.partial(weight.linear, bias=layer.bias)


def _fp8(layer: nn.Linear) -> Product:
    weight = layer.weight.to(torch.float8_e4m3fn).float()
    return functools.partial(nn.functional.linear, weight=weight, bias=layer.bias)


def _bfloat16(layer: nn.Linear) -> Product:
    weight = layer.weight.bfloat16().float()
    return lambda x: (
        nn.functional.linear(x.bfloat16().float(), weight, layer.bias).bfloat16().float()
    )


WAYS = {"bfloat16": _bfloat16, "--int8": _int8, "int8, not rotated": _unrotated, "--fp8": _fp8}


def _error(made: torch.Tensor, exact: torch.Tensor) -> float:
    return ((made - exact).norm() / exact.norm()).item()


def row(model: Any, run: Callable[[Any], torch.Tensor], way: Callable[..., Product]) -> list[str]:
    """Each layer gets the exact model's inputs. Then all of them are replaced at once."""
    errors: dict[nn.Module, list[float]] = {}

    def compare(product: Product, layer: nn.Module, args: Any, output: torch.Tensor) -> None:
        errors.setdefault(layer, []).append(_error(product(args[0]), output))

    watched, replaced = copy.deepcopy(model), copy.deepcopy(model)
    for own, other in zip(watched.modules(), replaced.modules(), strict=True):
        if isinstance(own, nn.Linear):
            other.forward = product = way(own)
            own.register_forward_hook(functools.partial(compare, product))
    whole = _error(run(replaced), run(watched))
    by_layer = [statistics.fmean(own) for own in errors.values()]
    return [f"{error:.1%}" for error in (statistics.median(by_layer), max(by_layer), whole)]


def _t5() -> tuple[Any, Callable[[Any], torch.Tensor]]:
    name = "google/flan-t5-base"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    model = transformers.T5EncoderModel.from_pretrained(name, dtype=torch.float32)
    return model, lambda own: torch.cat([own(each).last_hidden_state[0] for each in ids])


def _sam(photos: list[str]) -> tuple[Any, Callable[[Any], torch.Tensor]]:
    name = "facebook/sam-vit-base"
    processor = transformers.SamImageProcessorPil.from_pretrained(name)
    pictures = (Image.open(photo).convert("RGB") for photo in photos)
    pixels = [processor(picture, return_tensors="pt").pixel_values for picture in pictures]
    model = transformers.SamModel.from_pretrained(name, dtype=torch.float32).vision_encoder
    return model, lambda own: torch.cat([own(each).last_hidden_state for each in pixels])


@torch.no_grad()
def main(photos: list[str]) -> None:
    # The same integers. Many CPUs multiply int8 matrices far more slowly.
    vars(torch)["_int_mm"] = lambda left, right: (left.double() @ right.double()).int()
    rows = [["model", "arithmetic", "median layer", "worst layer", "whole encoder"]]
    for title, (model, run) in {"flan-t5-base": _t5(), "SAM": _sam(photos)}.items():
        rows += [[title, name, *row(model, run, way)] for name, way in WAYS.items()]
    print(f"Relative L2 error against float32, measured on the CPU.\n\n{table(rows)}")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
