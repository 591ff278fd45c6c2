"""Reads a ComfyUI graph, from the sampler that feeds the saved picture.

Nodes are known by their inputs where that is enough, since custom nodes copy those names.
"""

import re
from collections.abc import Iterable

from app.imaging.comfy_graph import Node, chain, read_nodes, upstream
from app.imaging.foreign import ENCODERS, Foreign, listed, number, shown

TOOL = "ComfyUI"
_MOST_SAVERS, _MOST_HOPS, _MOST_LORAS = 16, 16, 100
_BESIDE_THE_PICTURE = ("model", "clip", "vae", "positive", "negative", "guider", "mask")
_TEXTS = ("populated_text", "text", "t5xxl", "text_g", "prompt")
_CONDITIONINGS = ("conditioning", "conditioning_to", "conditioning_1")
_MODELS = ("ckpt_name", "unet_name")
_PRIMITIVES = {"value", "int", "float", "number", "string", "text", "prompt", "seed"}
_MASKERS = {"InpaintModelConditioning", "SetLatentNoiseMask", "VAEEncodeForInpaint"}
# These need no note, though no value is read from them.
_PLAIN = re.compile(
    r"(Save|Preview|Load)Image(Mask|Output)?|VAE(De|En)code.*|CheckpointLoader.*|Reroute"
    r"|ConditioningZeroOut|InpaintModelConditioning|SetLatentNoiseMask|ReferenceLatent"
    r"|FluxKontextImageScale|(Basic|CFG)Guider|SamplerCustom.*|.*ControlNet.*"
)


def read_graph(text: str, file_name: str) -> Foreign | None:
    """None if the text is no graph, or has no sampler."""
    nodes = read_nodes(text)
    savers = _savers(nodes, file_name) or [node for node in nodes if _is_sampler(node)]
    ends = [(end, passes) for end in savers[:_MOST_SAVERS] if (passes := _passes(end))]
    if not ends:
        return None
    end, passes = ends[0]
    found = _Reader(list(upstream([end])), passes).read()
    if len({others[-1] for _, others in ends}) > 1:
        found.notes.append(
            "The workflow saves several pictures, and the PNG does not say which it is. These are "
            "the settings of the first."
        )
    return found


def _savers(nodes: list[Node], file_name: str) -> list[Node]:
    """Those that may have written this file."""

    def fit(node: Node) -> tuple[int, bool]:
        prefix = node.values.get("filename_prefix")
        start = re.split(r"[/\\]", prefix)[-1] if isinstance(prefix, str) else ""
        return len(start) * file_name.startswith(start), "Preview" not in node.class_type

    savers = [n for n in nodes if n.has("images") and re.search("Save|Preview", n.class_type)]
    best = max(map(fit, savers), default=None)
    return [node for node in savers if fit(node) == best]


def _is_sampler(node: Node) -> bool:
    return node.has("latent_image") and node.has("model", "guider", "positive")


def _passes(end: Node) -> list[Node]:
    """The samplers that the picture went through, from the last to the first."""
    return list(filter(_is_sampler, upstream([end], _BESIDE_THE_PICTURE)))


class _Reader:
    def __init__(self, used: list[Node], passes: list[Node]) -> None:
        self._used, self._passes = used, passes
        self._found = Foreign(TOOL)
        self._understood = set(passes)

    def read(self) -> Foreign:
        found, sampler = self._found, self._passes[-1]
        guider = sampler.source("guider") or sampler
        self._read_model(chain(guider.source("model"), "model", "model1"))
        self._read_prompts(guider)
        self._read_sampling(sampler)
        self._read_start(sampler)
        found.cfg = number(self._value([guider], "cfg")) if guider.has("cfg") else 1
        if vae := self._text(self._used, "vae_name"):
            found.parts.append((vae, ("vae",)))
        self._note_the_rest(list(upstream([sampler])))
        return found

    def _value(self, nodes: Iterable[Node], *names: str) -> object:
        """Of the first node with such an input, whether it is typed there or linked."""
        if (node := next((node for node in nodes if node.has(*names)), None)) is None:
            return None
        self._understood.add(node)
        name = wanted = next(filter(node.has, names))
        for _ in range(_MOST_HOPS):
            if name in node.values:
                return node.values[name]
            node = node.links[name]
            inputs = {*node.values, *node.links} - {"control_after_generate"}
            if len(inputs) == 1 and (name := inputs.pop()).lower() in _PRIMITIVES | set(names):
                self._understood.add(node)
            elif not (name := next(filter(node.has, names), "")):
                break
        self._found.notes.append(
            f"The {shown(wanted)} input is left out: the node {shown(node.class_type)} works it "
            "out, and the PNG does not hold the result."
        )
        return None

    def _text(self, nodes: Iterable[Node], *names: str) -> str | None:
        value = self._value(nodes, *names)
        return value if isinstance(value, str) else None

    def _read_model(self, nodes: list[Node]) -> None:
        found = self._found
        found.model = self._text(nodes, *_MODELS) or ""
        for node in reversed(nodes[:_MOST_LORAS]):
            if name := self._text([node], "lora_name"):
                weight = self._value([node], "strength_model", "lora_model_strength", "strength")
                found.loras.append((name, number(weight)))
                if weight and self._value([node], "strength_clip") not in (None, weight):
                    found.lacks(f"The text encoders' own weight for the LoRA '{shown(name)}'")
            for key, row in node.values.items():
                match row:  # of rgthree's Lora Loader Stack, and of its Power Lora Loader
                    case str(name) if re.fullmatch(r"lora_\d\d", key):
                        weight = self._value([node], key.replace("lora", "strength"))
                        found.loras.append((name, number(weight)))
                    case {"on": is_on, "lora": str(name), "strength": weight}:
                        self._understood.add(node)
                        found.loras += [(name, weight)] if is_on else []
        found.loras = [lora for lora in found.loras if lora[0] != "None" and lora[1] != 0]

    def _read_prompts(self, guider: Node) -> None:
        found = self._found
        positive = _conditioning(guider, "positive", *_CONDITIONINGS)
        found.prompt = self._prompt(positive)
        found.negative_prompt = self._prompt(_conditioning(guider, "negative")) or ""
        found.distilled_guidance = number(self._value(positive, "guidance"))
        clips = chain(positive[-1].source("clip"), "clip") if positive else []
        for name in ("clip_name", "clip_name1", "clip_name2", "clip_name3"):
            if encoder := self._text(clips, name):
                found.parts.append((encoder, ENCODERS))
        if isinstance(layer := self._value(clips, "stop_at_clip_layer"), int) and layer != -1:
            found.lacks(f"Clip skip {shown(-layer)}")
        family = self._text((node for node in clips if node.has("clip_name", "clip_name1")), "type")
        has_references = any(node.class_type == "ReferenceLatent" for node in positive)
        if family == "flux2" or any("Flux2" in node.class_type for node in self._used):
            found.kind = "flux2"
            if has_references:
                found.notes.append("It had reference pictures, which klein takes in the Edit tab.")
        elif family == "sdxl":
            found.kind = "sdxl"
        elif family == "flux" or any("Flux" in node.class_type for node in positive):
            found.kind = "flux-kontext" if has_references else "flux"

    def _prompt(self, nodes: list[Node]) -> str | None:
        if any(node.class_type == "ConditioningZeroOut" for node in nodes):
            return ""
        if (text := self._text(nodes[-1:], *_TEXTS)) is None:
            return None
        if (second := self._text(nodes[-1:], "clip_l", "text_l")) and text and second != text:
            self._found.lacks("The separate prompt for CLIP-L")
        text = text or second or ""
        if "embedding:" in text:
            self._found.lacks("Textual inversion")
        # ComfyUI reads weights in round brackets only, and has no BREAK.
        return re.sub(r"\bBREAK\b", "break", re.sub(r"(?<!\\)[\[\]]", r"\\\g<0>", text))

    def _read_sampling(self, sampler: Node) -> None:
        found = self._found
        noise = [sampler, *chain(sampler.source("noise"), "noise")]
        found.seed = number(self._value(noise, "seed", "noise_seed"))
        sigmas = [sampler, *chain(sampler.source("sigmas"), "sigmas")]
        found.steps = number(self._value(sigmas, "steps", "steps_total"))
        found.strength = number(self._value(sigmas, "denoise"))
        # KarrasScheduler, SamplerEulerAncestral and their like are named for what they give.
        scheduler = next((node for node in sigmas if node.has("steps")), sampler)
        named = re.fullmatch("(.+)Scheduler", scheduler.class_type)
        found.schedule = self._text(sigmas, "scheduler") or (named[1].lower() if named else "")
        chooser = sampler.source("sampler")
        found.sampler = self._text(filter(None, (sampler, chooser)), "sampler_name") or ""
        if chooser and not chooser.has("sampler_name"):
            self._understood.add(chooser)
            found.sampler = chooser.class_type.removeprefix("Sampler")

    def _read_start(self, sampler: Node) -> None:
        found = self._found
        latents = list(upstream(filter(None, [sampler.source("latent_image")])))
        found.has_mask = any(node.class_type in _MASKERS for node in latents)
        if latents and not latents[0].has("pixels", "samples"):
            width, height = (number(self._value(latents[:1], side)) for side in ("width", "height"))
            found.size = None if width is None or height is None else (width, height)
        elif empty := [node for node in latents if re.match("Empty.*Latent", node.class_type[:99])]:
            found.size = number(self._value(empty, "width")), number(self._value(empty, "height"))
        steps, first = found.steps, self._value([sampler], "start_at_step")
        if not any(node.has("pixels") for node in latents):
            if found.strength not in (None, 1):
                found.lacks("Denoising an empty latent only in part")
            found.strength = None
        elif isinstance(first, int) and isinstance(steps, int) and 0 <= first < steps:
            found.strength = round(1 - first / steps, 4)
        elif found.strength is None:
            found.strength = 1.0
        elif found.strength != 1:
            found.notes.append(
                "ComfyUI runs all its steps at any strength, and here only that share of them "
                "runs. Divide steps by strength for as many."
            )

    def _note_the_rest(self, first_pass: list[Node]) -> None:
        found = self._found
        if len(self._passes) > 1:
            found.notes.append(
                f"The picture went through {len(self._passes)} samplers, as for a hires fix or a "
                "refiner. Only the first is restored."
            )
        if any("ControlNet" in node.class_type for node in self._used):
            found.had_controls()
        # A later pass has its own prompts, noise and so on, which the note above covers.
        later = set(upstream(self._passes[:-1])) - set(first_pass)
        known = {node.class_type for node in self._understood | later}
        classes = (node.class_type for node in self._used if node.class_type not in known)
        if rest := listed(name for name in classes if not _PLAIN.fullmatch(name[:99])):
            found.notes.append(f"These nodes have no match here, and are left out: {rest}.")


def _conditioning(node: Node, *names: str) -> list[Node]:
    """The nodes from one of a sampler's inputs back to the one that encodes a text."""
    found: dict[Node, None] = {}
    name = next((name for name in names if name in node.links), None)
    while name is not None and node.links[name] not in found:
        slot, node = node.slots[name], node.links[name]
        found[node] = None
        if node.has(*_TEXTS):
            break
        # A node that changes both prompts gives the positive one first.
        names = ("negative" if slot == 1 else "positive", *_CONDITIONINGS)
        only = next(iter(node.links)) if len(node.links) == 1 else None
        name = next((name for name in names if name in node.links), only)
    return list(found)
