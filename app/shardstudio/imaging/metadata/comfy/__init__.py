"""Reads a ComfyUI graph, from the sampler that feeds the saved picture.

A sampler's own inputs are read by their names, since custom nodes copy those. Nothing is read
through a node that is not known.
"""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from shardstudio.imaging.metadata.comfy import paths
from shardstudio.imaging.metadata.comfy.graph import Node, read_nodes, rewire, upstream
from shardstudio.imaging.metadata.comfy.paths import MODELS, TEXTS, Path, path_from
from shardstudio.imaging.metadata.foreign import ENCODERS, Foreign, listed, number, shown

TOOL = "ComfyUI"
_MOST_SAVERS, _MOST_PASSES, _MOST_LORAS = 16, 16, 100
_MOST_JOINS, _MOST_JOINED_LETTERS = 32, 2**20
_BESIDE_THE_PICTURE = ("model", "clip", "vae", "positive", "negative", "guider", "mask")
_CONDITIONINGS = ("positive", "conditioning", "cond1")  # of a sampler or a guider
# By class, the input that brings a second prompt. A path follows the first.
_JOINED = {
    "ConditioningConcat": "conditioning_from",
    "ConditioningAverage": "conditioning_from",
    "ConditioningCombine": "conditioning_2",
}
_LORA_WEIGHTS = ("strength_model", "lora_model_strength", "lora_strength", "strength")
_MASKERS = {"InpaintModelConditioning", "SetLatentNoiseMask", "VAEEncodeForInpaint"}
# These need no note, though no value is read from them.
_PLAIN = re.compile(
    r"(Save|Preview|Load)Image(Mask|Output|Advanced)?|VAE(De|En)code.*|CheckpointLoader.*|Reroute"
    r"|ConditioningZeroOut|InpaintModelConditioning|SetLatentNoiseMask|ReferenceLatent"
    r"|FluxKontextImageScale|(Basic|CFG)Guider|SamplerCustom.*|.*Control[Nn]et.*"
    r"|QwenImage21Cache|ModelAttentionBackend"
)
_SAMPLING = re.compile(
    r"KSampler(Advanced|( Adv\.)? \(Efficient\))?|SamplerCustom(Advanced)?|(Random|Disable)Noise"
    r"|(Basic|CFG)Guider|(Basic|Karras|Exponential|Polyexponential|SDTurbo|BetaSampling|Flux2"
    r"|AlignYourSteps|GITS|Laplace|VP|OptimalSteps)Scheduler"
)


class Lost(NamedTuple):
    """In place of the weight of a LoRA that cannot be restored."""

    fault: str


def read_graph(text: str, file_name: str) -> Foreign | None:
    """None if the text is no graph, or has no sampler."""
    nodes = read_nodes(text)
    rewire(nodes)
    savers = _savers(nodes, file_name) or [node for node in nodes if _is_sampler(node)]
    ends = [(end, passes) for end in savers[:_MOST_SAVERS] if (passes := _passes(end))]
    if not ends:
        return None
    end, passes = ends[0]
    if len(_first_passes(passes)) > 1:
        note = "The picture comes from several samplers, and the workflow does not say how."
        return Foreign(TOOL, hides_model=True, notes=[note])
    found = _Reader(list(upstream([end])), passes).read()
    if len({others[-1] for _, others in ends}) > 1:
        found.notes.append(
            "The workflow saves several pictures, and the file does not say which it is. These are "
            "the settings of the first."
        )
    return found


def _savers(nodes: list[Node], file_name: str) -> list[Node]:
    """Those that may have written this file."""

    def fit(node: Node) -> tuple[int, bool]:
        prefix = node.values.get("filename_prefix")
        start = re.split(r"[/\\]", prefix)[-1] if isinstance(prefix, str) else ""
        return len(start) if file_name.startswith(start) else 0, "Preview" not in node.class_type

    savers = [n for n in nodes if n.has("images") and re.search("Save|Preview", n.class_type)]
    best = max(map(fit, savers), default=None)
    return [node for node in savers if fit(node) == best]


def _is_sampler(node: Node) -> bool:
    return node.has("latent_image") and node.has("model", "guider", "positive")


def _passes(end: Node) -> list[Node]:
    """The samplers that the picture went through, from the last to the first."""
    passes = list(filter(_is_sampler, upstream([end], _BESIDE_THE_PICTURE)))[:_MOST_PASSES]
    first = _first_passes(passes)
    return sorted(passes, key=lambda sampler: sampler in first)


def _first_passes(passes: list[Node]) -> list[Node]:
    """Those that start from no other's picture."""
    return [p for p in passes if sum(map(_is_sampler, upstream([p], _BESIDE_THE_PICTURE))) == 1]


class _Reader:
    def __init__(self, used: list[Node], passes: list[Node]) -> None:
        self._used, self._passes = used, passes
        self._found = Foreign(TOOL)
        self._understood = set(passes)
        self._joins_left = _MOST_JOINS

    def read(self) -> Foreign:
        found, sampler = self._found, self._passes[-1]
        guider = sampler.source("guider") or sampler
        self._read_model(path_from(guider, "model", paths.MODEL))
        self._read_prompts(guider)
        self._read_sampling(sampler)
        self._read_start(sampler)
        found.cfg = number(self._value([guider], "cfg")) if guider.has("cfg") else 1
        loaders = [node for node in self._used if node.has("vae_name")]
        is_one = len({str(node.values.get("vae_name")) for node in loaders}) == 1
        if is_one and (vae := self._text(loaders, "vae_name")):
            found.parts.append((vae, ("vae",)))
        self._note_the_rest(list(upstream([sampler])))
        return found

    def _value(self, nodes: Iterable[Node], *names: str) -> object:
        """Of the first node with such an input, whether it is typed there or linked."""
        if (node := next((node for node in nodes if node.has(*names)), None)) is None:
            return None
        self._understood.add(node)
        if (name := next(filter(node.has, names))) in node.values:
            return node.values[name]
        self._found.notes.append(
            f"The {shown(name)} input is left out: the node {shown(node.links[name].class_type)} "
            "works it out, and the picture does not hold the result."
        )
        return None

    def _text(self, nodes: Iterable[Node], *names: str) -> str | None:
        value = self._value(nodes, *names)
        return value if isinstance(value, str) else None

    def _stops_at(self, node: Node | None, subject: str) -> None:
        if node:
            self._understood.add(node)
            self._found.notes.append(
                f"{subject} is left out: it comes from the node {shown(node.class_type)}, and the "
                "workflow does not say what that makes of its inputs."
            )

    def _read_model(self, path: Path) -> None:
        found, nodes = self._found, list(path.passed)
        if loader := paths.loader_of(path):
            nodes.append(loader)
            found.model = self._text([loader], *MODELS) or ""
        else:
            self._stops_at(path.end, "The model")
            self._lose_loras_behind(path.end)
        found.hides_model = path.end is not None and not found.model
        for node in reversed(nodes[:_MOST_LORAS]):
            self._lose_loras_behind(node.source("lora_stack", "optional_lora_stack"))
            self._read_lora(node, "lora_name", *_LORA_WEIGHTS)
            for key, row in (node.values | node.links).items():
                match row:  # of rgthree's Lora Loader Stack, and of its Power Lora Loader
                    case _ if re.fullmatch(r"lora_\d\d", key) and not isinstance(row, dict):
                        self._read_lora(node, key, key.replace("lora", "strength"))
                    case {"on": is_on, "lora": str(name), "strength": weight}:
                        self._understood.add(node)
                        found.loras += [(name, weight)] if is_on else []
        found.loras = [lora for lora in found.loras if lora[0] != "None" and lora[1] != 0]

    def _read_lora(self, node: Node, name_input: str, *weight_inputs: str) -> None:
        if not node.has(name_input):
            return
        self._understood.add(node)
        name = node.values.get(name_input)
        weight = number(next((node.values[n] for n in weight_inputs if n in node.values), None))
        if weight == 0 or name in ("", "None"):
            return
        if source := node.source(name_input):
            self._lose_lora("", "gets its name from", source)
        elif source := node.source(*weight_inputs):
            self._lose_lora(str(name), "gets its weight from", source)
        elif isinstance(name, str):
            self._found.loras.append((name, weight))
            if weight and self._value([node], "strength_clip") not in (None, weight):
                self._found.lacks(f"The text encoders' own weight for the LoRA '{shown(name)}'")

    def _lose_loras_behind(self, unknown: Node | None) -> None:
        """Choosing a model by hand would not bring these back."""
        if unknown and any(map(_names_a_lora, upstream([unknown]))):
            self._lose_lora("", "may come through", unknown)

    def _lose_lora(self, name: str, cause: str, unknown: Node) -> None:
        self._understood.add(unknown)
        self._found.loras.append((name, Lost(f"{cause} the node {shown(unknown.class_type)}")))

    def _read_prompts(self, guider: Node) -> None:
        found = self._found
        name = next(filter(guider.has, _CONDITIONINGS), "")
        path = path_from(guider, name, paths.CONDITIONING)
        found.prompt = self._prompt(path, "The prompt")
        if guider.source("negative"):
            negative = path_from(guider, "negative", paths.CONDITIONING)
            found.negative_prompt = self._prompt(negative, "The negative prompt")
        encoder = paths.encoder_of(path)
        positive = [*path.passed, *filter(None, [encoder])]
        found.distilled_guidance = number(self._value(positive, "guidance"))
        clips = _nodes(path_from(encoder, "clip", paths.CLIP)) if encoder else []
        for name in ("clip_name", "clip_name1", "clip_name2", "clip_name3"):
            if file := self._text(clips, name):
                found.parts.append((file, ENCODERS))
        if isinstance(layer := self._value(clips, "stop_at_clip_layer"), int):
            found.clip_skip = -layer
        family = self._text((node for node in clips if node.has("clip_name", "clip_name1")), "type")
        has_references = any(node.class_type == "ReferenceLatent" for node in positive)
        found.family = family or ""
        if encoder:
            found.encoder_node = encoder.class_type
            found.has_references = any(name.startswith("image") for name in encoder.links)
        if family == "flux2" or any("Flux2" in node.class_type for node in self._used):
            found.kind = "flux2"
            if has_references:
                found.notes.append("It had reference pictures, which klein takes in the Edit tab.")
        elif family == "sdxl":
            found.kind = "sdxl"
        elif family == "flux" or any("Flux" in node.class_type for node in positive):
            found.kind = "flux-kontext" if has_references else "flux"
        else:
            found.has_references |= has_references

    def _prompt(self, path: Path, subject: str) -> str | None:
        kept = list(
            itertools.takewhile(lambda node: node.class_type != "ConditioningZeroOut", path.passed)
        )
        text = self._encoded_text(path, subject) if kept == path.passed else ""
        for node in reversed(kept):
            if text is not None and node.class_type in _JOINED:
                text = self._joined(text, node, subject)
        return text

    def _joined(self, first: str, node: Node, subject: str) -> str | None:
        self._joins_left -= 1  # which ends a cycle
        if self._joins_left < 0 or len(first) > _MOST_JOINED_LETTERS:
            self._found.notes.append(f"{subject} is left out: it has too many parts.")
            return None
        path = path_from(node, _JOINED[node.class_type], paths.CONDITIONING)
        if (second := self._prompt(path, subject)) is None:
            return None
        if node.class_type == "ConditioningConcat":
            self._understood.add(node)
            return " BREAK ".join(filter(None, (first, second)))
        if not first or second in ("", first):
            return first or second
        self._understood.add(node)
        self._found.notes.append(
            f"{subject} is left out: the node {node.class_type} mixes '{shown(first)}' with "
            f"'{shown(second)}', and prompts are not mixed here."
        )
        return None

    def _encoded_text(self, path: Path, subject: str) -> str | None:
        if (encoder := paths.encoder_of(path)) is None:
            self._stops_at(path.end, subject)
            return None
        names = ("text_g",) if encoder.values.get("with_SDXL") else TEXTS  # smZ's has both
        if encoder.class_type == paths.BOTH_PROMPTS and path.slot:
            names = ("negative_prompt",)
        if (text := self._text([encoder], *names)) is None:
            return None
        if (second := self._text([encoder], "clip_l", "text_l")) and text and second != text:
            self._found.lacks("The separate prompt for CLIP-L")
        if not text and encoder.source("clip_l", "text_l"):
            return None
        text = text or second or ""
        if "embedding:" in text:
            self._found.lacks("Textual inversion")
        if encoder.values.get("parser") == "A1111":
            return text
        # ComfyUI reads weights in round brackets only, and has no BREAK.
        text = re.sub(r"(?<!\\)[\[\]]", r"\\\g<0>", text)
        return text if "WithBreak" in encoder.class_type else re.sub(r"\bBREAK\b", "break", text)

    def _read_sampling(self, sampler: Node) -> None:
        found = self._found
        noise = filter(None, [sampler, sampler.source("noise")])
        found.seed = number(self._value(noise, "seed", "noise_seed"))
        sigmas = [sampler, *_nodes(path_from(sampler, "sigmas", paths.SIGMAS))]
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
        read = filter(None, [sampler, sampler.source("guider"), sampler.source("noise"), scheduler])
        if names := listed(n.class_type for n in read if not _SAMPLING.fullmatch(n.class_type)):
            found.notes.append(
                f"Of these nodes, only the inputs that ComfyUI's own have too are read: {names}."
            )

    def _read_start(self, sampler: Node) -> None:
        found = self._found
        latents = list(upstream(filter(None, [sampler.source("latent_image")])))
        found.has_mask = any(node.class_type in _MASKERS for node in latents)
        start = path_from(sampler, "latent_image", paths.LATENT).end
        is_empty = not any(node.has("pixels") for node in latents)
        if start and paths.has_own_size(start):
            width, height = (number(self._value([start], side)) for side in ("width", "height"))
            found.size = None if width is None or height is None else (width, height)
        elif is_empty and not (found.has_references and _sizes_as_we_do(start)):
            self._stops_at(start, "The size")
        steps, first = found.steps, self._value([sampler], "start_at_step")
        if is_empty:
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
        if nets := [node for node in self._used if re.search("Control[Nn]et", node.class_type)]:
            found.had_controls()
            self._understood.update(filter(None, (net.source("model_patch") for net in nets)))
        # A later pass has its own prompts, noise and so on, which the note above covers.
        later = set(upstream(self._passes[:-1])) - set(first_pass)
        known = {node.class_type for node in self._understood | later}
        classes = (node.class_type for node in self._used if node.class_type not in known)
        if rest := listed(name for name in classes if not _PLAIN.fullmatch(name[:99])):
            found.notes.append(f"These nodes have no match here, and are left out: {rest}.")


def _nodes(path: Path) -> list[Node]:
    return [*path.passed, *filter(None, [path.end])]


def _sizes_as_we_do(start: Node | None) -> bool:
    """A megapixel in the shape of the first picture, which is an edit's automatic size."""
    if start is None or start.class_type != paths.BOTH_PROMPTS:
        return False
    return start.values.get("resolution") == 1024


def _names_a_lora(node: Node) -> bool:
    def is_file(value: object) -> bool:
        if isinstance(value, dict):  # a row of the Power Lora Loader
            return bool(value.get("on"))
        return isinstance(value, str) and value.endswith((".safetensors", ".sft", ".ckpt", ".pt"))

    return any("lora" in key.lower() and is_file(value) for key, value in node.values.items())
