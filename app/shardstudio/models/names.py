"""What files call the layers of each class. Checkpoints and LoRAs are both read through this."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from shardstudio.families.sdxl import names
from shardstudio.models import bfl, clip, vae
from shardstudio.models.family import Shapes

# From a layer's path in the model to its name in some files, or None. It also gets the layout.
Naming = Callable[[str, Shapes], str | None]

_NAMINGS: dict[str, tuple[Naming, ...]] = {
    "FluxTransformer2DModel": (bfl.original, bfl.xlabs_lora, bfl.onetrainer_lora),
    "Flux2Transformer2DModel": (bfl.original, bfl.onetrainer_lora),
    "FluxControlNetModel": (bfl.original,),
    "UNet2DConditionModel": (names.original,),
    "AutoencoderKL": (vae.original, vae.early_diffusers),
    "AutoencoderKLFlux2": (vae.original, vae.original_flux2),
    "CLIPTextModel": (clip.in_text_model, clip.open_clip),
    "CLIPTextModelWithProjection": (clip.open_clip,),
    "T5EncoderModel": (clip.tied_embedding, clip.t5_gguf),
    "Qwen3Model": (clip.in_language_model,),
}
# The order of the layers that one layer of a file holds.
_STACKED = [re.compile(rf"(to_|add_|\.){n}(_proj)?$") for n in "qkv"] + [re.compile("")]
_SWAPPED = "final_layer.adaLN_modulation.1"  # has (shift, scale), and diffusers (scale, shift)


class Origin(NamedTuple):
    """Where one layer of a model lies in a file."""

    name: str
    rows: tuple[range, ...]  # of the file's layer, which may hold several of the model's
    total_rows: int


def origins(class_name: str, layout: Shapes) -> dict[str, list[Origin]]:
    """By the path of each layer, the names that it may have. Its own comes first."""
    rows = {key.rpartition(".")[0]: shape[0] for key, shape in layout.items() if shape}
    found = {path: [Origin(path, (range(count),), count)] for path, count in rows.items()}
    for naming in _NAMINGS.get(class_name, ()):
        sharing = defaultdict(list)
        for path in rows:
            if (name := naming(path, layout)) and name != path:
                sharing[name].append(path)
        for name, paths in sharing.items():
            start, total = 0, sum(rows[path] for path in paths)
            for path in sorted(paths, key=_place):
                own: tuple[range, ...] = (range(start, start + rows[path]),)
                if name == _SWAPPED:
                    own = range(total // 2, total), range(total // 2)
                found[path].append(Origin(name, own, total))
                start += rows[path]
    return found


def _place(path: str) -> int:
    return next(index for index, pattern in enumerate(_STACKED) if pattern.search(path))
