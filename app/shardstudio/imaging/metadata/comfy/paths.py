"""Follows a model, a prompt or a latent back through the ComfyUI nodes known to change it."""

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
