"""Follows a model, a prompt or a latent back through known ComfyUI nodes, to its source."""

import re
from typing import NamedTuple

from shardstudio.imaging.metadata.comfy.graph import Node

_LORAS = (
    r"LoraLoader(ModelOnly|\|pysssss)?|(Power Lora Loader|Lora Loader Stack) \(rgthree\)"
    r"|Lora Loader|Load Lora|NunchakuFluxLoraLoader"
)
_MODEL_PATCHES = (
    r"ModelSampling\w+|FreeU(_V2)?|CFG(Norm|ZeroStar)|RescaleCFG|APG|TCFG|Mahiro|HyperTile"
    r"|(Perturbed|Self)AttentionGuidance|SkipLayerGuidance\w+|DifferentialDiffusion|TomePatchModel"
    r"|PatchModelAddDownscale|TorchCompileModel\w*|(Easy|Lazy|Tea|FluxKV)Cache|ApplyFBCacheOnModel"
    r"|PathchSageAttentionKJ|IPAdapter(Advanced|FaceID|UnifiedLoader\w*)?|ApplyPulid(Flux)?"
    r"|QwenImage21Cache|ModelAttentionBackend|(QwenImageDiffsynth|ZImageFun)Controlnet"
)
_CLIP_PATCHES = r"CLIPSetLastLayer|T5TokenizerOptions|CLIPAttentionMultiply|OverrideCLIPDevice"
# A pattern of classes, and for each of their outputs the input that it comes from.
_Rules = dict[str, tuple[str, ...]]
MODEL: _Rules = {f"{_LORAS}|{_MODEL_PATCHES}": ("model",)}
CLIP: _Rules = {_LORAS: ("", "clip"), _CLIP_PATCHES: ("clip",)}
SIGMAS: _Rules = {r"SplitSigmas(Denoise)?|SetFirstSigma": ("sigmas", "sigmas")}
LATENT: _Rules = {r"SetLatentNoiseMask|RepeatLatentBatch|LatentFromBatch": ("samples",)}
CONDITIONING: _Rules = {
    r"Flux(Disable)?Guidance|ReferenceLatent|FluxKontextMultiReferenceLatentMethod"
    r"|Conditioning(ZeroOut|Set\w+)|(ControlNet|StyleModel)Apply|unCLIPConditioning": (
        "conditioning",
    ),
    r"Conditioning(Concat|Average)": ("conditioning_to",),
    r"ConditioningCombine": ("conditioning_1",),
    r"ControlNet(ApplyAdvanced|ApplySD3|InpaintingAliMamaApply)|ACN_AdvancedControlNetApply\w*"
    r"|InpaintModelConditioning|InstructPixToPixConditioning": ("positive", "negative"),
}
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
# It has both prompts, and its third output is an empty latent in the shape of its first picture.
BOTH_PROMPTS = "TextEncodeQwenImage21"
_SIZE_PICKERS = re.compile(r"CR (SDXL |SD1\.5 )?Aspect Ratio")


class Path(NamedTuple):
    """Nearest first. ``end`` is the first node that is not known to hand the thing on."""

    passed: list[Node]
    end: Node | None = None
    slot: int = 0  # the output of ``end`` that is taken


def path_from(node: Node, name: str, rules: _Rules) -> Path:
    """From one input of a node."""
    passed: dict[Node, None] = {}
    while name in node.links and node.links[name] not in passed:
        slot, node = node.slots[name], node.links[name]
        fitting = (own for kind, own in rules.items() if re.fullmatch(kind, node.class_type[:99]))
        if not (name := dict(enumerate(next(fitting, ()))).get(slot, "")):
            return Path(list(passed), node, slot)
        passed[node] = None
    return Path(list(passed))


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
    if node.class_type == BOTH_PROMPTS:
        return node if path.slot in (0, 1) else None
    return node if _ENCODERS.fullmatch(node.class_type) and path.slot == 0 else None


def has_own_size(latent: Node) -> bool:
    """Whether its width and height count. A preset would override them."""
    if _SIZE_PICKERS.fullmatch(latent.class_type):
        choices = latent.values.get("aspect_ratio"), latent.values.get("swap_dimensions")
        return choices == ("custom", "Off") and latent.values.get("prescale_factor", 1) == 1
    return _has_only(latent, "width", "height", "batch_size")


def _has_only(node: Node, *names: str) -> bool:
    return {*node.values, *node.links} <= set(names)
