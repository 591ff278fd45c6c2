"""Recognises single-file checkpoints and LoRAs by their tensors' names."""

from dataclasses import replace
from pathlib import Path

from app.checkpoints.headers import Shapes, read_shapes
from app.checkpoints.sources import Source
from app.checkpoints.stack import Part
from app.errors import ModelError

UNET_PREFIX = "model.diffusion_model."
PREFIXES = {
    "unet": UNET_PREFIX,
    "vae": "first_stage_model.",
    "text_encoder": "conditioner.embedders.0.transformer.",
    "text_encoder_2": "conditioner.embedders.1.model.",
}


def _bare(shapes: Shapes) -> Shapes:
    return {key.removeprefix(UNET_PREFIX): shape for key, shape in shapes.items()}


def kind_of(shapes: Shapes) -> str | None:
    if any(mark in key for key in shapes for mark in ("lora_", "lora.", ".lokr_")):
        return "lora"
    names = _bare(shapes)
    if "img_in.weight" in names and "single_blocks.0.linear1.weight" in names:
        return "flux"
    if "input_blocks.0.0.weight" in names and "label_emb.0.0.weight" in names:
        return "inpaint"
    return None


def default_base(shapes: Shapes) -> str:
    if kind_of(shapes) == "inpaint":
        return "sdxl-inpaint"
    return "flux-dev" if "guidance_in.in_layer.weight" in _bare(shapes) else "flux-schnell"


def parts(source: Source, shapes: Shapes, base: dict[str, Part]) -> dict[str, Part]:
    """The base's networks that the file replaces, with the sizes that the file shows."""
    names = _bare(shapes)
    if any(key.endswith((".scale_weight", ".weight_scale", ".absmax")) for key in names):
        raise ModelError(
            f"{source.name} is quantised with scales, which is not supported. Use its bf16 or "
            "plain fp8 release; --fp8 saves the same memory."
        )

    def count(blocks: str) -> int:
        return len({key.split(".")[1] for key in names if key.startswith(blocks)})

    changes: dict[str, dict[str, object]]
    if kind_of(shapes) == "flux":
        changes = {
            "transformer": {
                "num_layers": count("double_blocks."),
                "num_single_layers": count("single_blocks."),
                "guidance_embeds": "guidance_in.in_layer.weight" in names,
            }
        }
    else:
        changes = {
            n: {} for n, start in PREFIXES.items() if any(k.startswith(start) for k in shapes)
        }
        changes["unet"] = {"in_channels": names["input_blocks.0.0.weight"][1]}
        if "vae" in changes:
            changes["vae"] = {"force_upcast": True}  # it may be the stock one, which overflows fp16
    return {
        name: replace(
            base[name],
            config={**base[name].config, **change},
            source=source,
            files=tuple(source.sizes),
            single_file=True,
        )
        for name, change in changes.items()
    }


def lora_shapes(path: Path) -> Shapes:
    if not path.is_file():
        raise ModelError(f"LoRA {path.name} was not found. Give the path of a .safetensors file.")
    shapes = read_shapes(path)
    if kind_of(shapes) != "lora":
        raise ModelError(f"{path.name} is not a LoRA. If it is a checkpoint, give it as the model.")
    return shapes
