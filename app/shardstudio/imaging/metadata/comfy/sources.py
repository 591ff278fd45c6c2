"""The ComfyUI nodes that are known to make a model, a prompt or a latent from their own inputs."""

import re

from shardstudio.imaging.metadata.comfy.graph import Node
from shardstudio.imaging.metadata.comfy.paths import Path

MODELS = ("ckpt_name", "unet_name")
TEXTS = ("populated_text", "text", "t5xxl", "text_g", "prompt")
_LOADERS = re.compile(
    r"CheckpointLoader(Simple|KJ|\|pysssss|SimpleWithNoiseSelect|SimpleShared //Inspire)?"
    r"|UNETLoader|UnetLoaderGGUF(Advanced)?|Efficient Loader|easy (full|a1111|comfy|flux)Loader"
    r"|(CheckpointLoader(Simple|NF4)|UNETLoader|UnetLoaderGGUF(Advanced)?)(DisTorch2?)?MultiGPU"
)
_ENCODERS = re.compile(
    r"CLIPTextEncode(SDXL(Refiner|\+)?|Flux|SD3|HiDream|PixArtAlpha|WithBreak)?|smZ CLIPTextEncode"
    r"|TextEncode(QwenImageEdit(Plus)?|ZImageOmni)|BNK_CLIPTextEncode(SDXL)?Advanced"
    r"|AdvancedCLIPTextEncodeWithBreak"
)
_SIZE_PICKERS = re.compile(r"CR (SDXL |SD1\.5 )?Aspect Ratio")


def loader_of(path: Path) -> Node | None:
    """The node that loads a model's file, if the path ends at one."""
    if (node := path.end) is None or not node.has(*MODELS) or node.has("model", "model_override"):
        return None
    is_plain = _has_only(node, *MODELS, "weight_dtype")
    return node if is_plain or _LOADERS.fullmatch(node.class_type) else None


def encoder_of(path: Path) -> Node | None:
    """Known by name alone, as even one with no other input may translate or fill in its text."""
    if (node := path.end) is None or not node.has(*TEXTS):
        return None
    if node.class_type == "ImpactWildcardEncode":
        return node if path.slot == 2 else None
    return node if _ENCODERS.fullmatch(node.class_type) and path.slot == 0 else None


def has_own_size(latent: Node) -> bool:
    """Whether its width and height count. A preset would override them."""
    if _SIZE_PICKERS.fullmatch(latent.class_type):
        choices = latent.values.get("aspect_ratio"), latent.values.get("swap_dimensions")
        return choices == ("custom", "Off") and latent.values.get("prescale_factor", 1) == 1
    return _has_only(latent, "width", "height", "batch_size")


def _has_only(node: Node, *names: str) -> bool:
    return {*node.values, *node.links} <= set(names)
