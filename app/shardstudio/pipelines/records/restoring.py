"""A request from any picture: whole from one of ours, and as far as it goes from another tool's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.library import Lookup
from shardstudio.errors import BadInput
from shardstudio.families import FAMILIES, Family, family_of
from shardstudio.imaging.metadata import comfy, invoke, png_record
from shardstudio.imaging.metadata.any_tool import read_foreign
from shardstudio.imaging.metadata.foreign import Foreign, listed, number, shown
from shardstudio.pipelines import PIPELINES, Pipeline, kinds_of, request_type, tasks
from shardstudio.pipelines.records.request_records import request_of
from shardstudio.requests.prompts.prompt_tags import split_tags
from shardstudio.requests.samplers import SAMPLERS, letters
from shardstudio.requests.tasks import Request

# Takes another tool's name for a file, the kinds wanted, and the family that it should suit.
Find = Callable[[str, tuple[str, ...], str | None], Lookup]

_KINDS = tuple(kind for family in FAMILIES for kind in family.kinds)
_FLOW_SCHEDULES = ("", "simple", "normal", "flux2")
_MOST_LOOKUPS, _LONGEST_NAME, _MOST_NOTES = 64, 500, 30


@dataclass(frozen=True)
class Restored:
    request: Request  # its pictures are blank
    tool: str | None = None  # None for Shard Studio
    notes: tuple[str, ...] = ()  # plain text, which may quote the file
    # By field of the request, why it is lost. Only those that decide what the picture shows.
    losses: Mapping[str, str] = field(default_factory=dict)


class _File(NamedTuple):
    name: str = ""
    kind: str = ""
    fault: str = ""  # if it has no name


def restore(
    path: Path,
    find: Find,
    most_loras: int | None = None,
    task: str | None = None,
    named_kind: str | None = None,
) -> Restored:
    """The last three are for another tool's picture. It gets that task if its model can do it.

    ``named_kind`` is that of a model which the user has named, in place of the picture's.
    """
    texts = png_record.read_settings(path)
    if png_record.KEY in texts:
        return Restored(request_of(png_record.read_record(path)))
    found, tool = read_foreign(texts, path.name)
    if found is None:
        cause = (
            "only as InvokeAI's graph or in the form of InvokeAI 2, and neither is read here"
            if texts.keys() <= set(invoke.UNREAD)
            else "they are damaged, or are neither Automatic1111's text, a ComfyUI graph with a "
            "sampler, nor those of InvokeAI 3 or later"
        )
        raise BadInput(
            f"'{path.name}' holds another tool's settings, but {cause}. Open it in the tool that "
            "made it, and copy them by hand."
        )
    restored = _Translation(found, find, task, named_kind).restored(most_loras)
    return replace(restored, tool=tool)


class _Translation:
    """Builds a record value by value, so that a wrong one costs only itself."""

    def __init__(
        self, found: Foreign, find: Find, task: str | None, named_kind: str | None
    ) -> None:
        self._found, self._find = found, find
        self._notes: list[str] = []
        self._losses: dict[str, str] = {}
        model = self._look_up(found.model, _KINDS, None)
        kinds = kinds_of(task) if task else ()
        told = named_kind or model.kind or _likely_kind(found)
        self._kind = told or (kinds[0] if kinds else _usual_kind())
        suited = [own for own in PIPELINES if self._kind in own.kinds]
        asked = (own for own in suited if task and own.request_type is request_type(task))
        pipeline = next(asked, None) or self._likeliest(suited, model)
        self._task = pipeline.request_type.kind
        self._options = pipeline.options
        family = family_of(self._kind)
        assert family is not None
        self._family = family
        self._record: dict[str, Any] = {"pipeline": self._task}
        if not named_kind:
            self._record["model"] = model.name or self._stand_in(model.fault)

    def _likeliest(self, suited: list[Pipeline[Any, Any]], model: _File) -> Pipeline[Any, Any]:
        """The first task, unless it had a mask or references, or no model here can do that one."""
        if self._found.has_references:
            suited = [own for own in suited if "images" in own.options] or suited
        usual = catalog.default(self._kind).name
        is_here = model.name or self._look_up(usual, (self._kind,), None).name
        if self._found.has_mask:
            suited = [own for own in suited if "mask" in own.options] or suited
        if not is_here:
            suited = [own for own in suited if own.is_default and "mask" in own.options] or suited
        return min(suited, key=lambda own: list(tasks()).index(own.request_type.kind))

    def restored(self, most_loras: int | None) -> Restored:
        found = self._found
        prompt, loras = self._without_tags(found.prompt or "")
        self._take_prompts(prompt)
        self._take_parts()
        self._take_loras(found.loras + loras, most_loras)
        self._take("steps", found.steps)
        self._take("seed", found.seed)
        self._take_size()
        self._take("guidance", self._guidance())
        self._take_sampler()
        self._take_clip_skip()
        self._take_strength()
        if found.has_controls and "controls" in self._options:
            self._losses["controls"] = "It was made with a ControlNet, whose picture it lacks."
        if found.has_references and "images" not in self._options:
            self._notes.append("It had reference pictures, which drawing does not take.")
        notes = list(dict.fromkeys(self._notes + found.notes))
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES} more notes are not shown."]
        if "seed" in self._record:
            notes.append("The same seed draws other noise here, so the picture will differ.")
        return Restored(request_of(self._record), found.tool, tuple(notes), self._losses)

    def _take(self, name: str, value: Any) -> None:
        if value is not None and self._accepts(name, value, f"The {name.replace('_', ' ')} value"):
            self._record[name] = value

    def _accepts(self, name: str, value: Any, subject: str) -> bool:
        try:
            request_of({"pipeline": self._record["pipeline"], name: value})
        except BadInput as error:
            self._notes.append(f"{subject} is left out: {error}")
            return False
        return True

    def _look_up(self, name: str, kinds: tuple[str, ...], family: Family | None) -> _File:
        is_name = 0 < len(name) <= _LONGEST_NAME and name.isprintable()
        found = (
            self._find(name, kinds, family.name if family else None) if is_name else Lookup(None)
        )
        if found.refusal:
            self._notes.append(found.refusal)
        if (choice := found.choice) is None:
            return _File(fault="cannot be used" if found.refusal else "is not here")
        if family and not choice.suits(family.name):
            return _File(fault=f"is not for {family.title}")
        if found.rivals:
            return _File(fault=f"could be any of {found.candidates}")
        if found.is_guess:
            self._notes.append(f"'{shown(name)}' is taken to mean {choice.name}.")
        # A Kontext file has the shapes of dev, so the picture tells which it served as.
        likely = (_likely_kind(self._found), *choice.kinds)
        return _File(choice.name, next(k for k in likely if k in kinds and k in choice.kinds))

    def _stand_in(self, fault: str) -> str | None:
        """A task's default model would not do for schnell, or for another family."""
        name, model = self._found.model, None
        if self._kind == "flux" and "schnell" in name.lower():
            model = self._look_up("flux-schnell", ("flux",), None).name or None
        elif self._family != family_of(kinds_of(self._task)[0]):
            model = self._look_up(self._nearest_entry().name, (self._kind,), None).name or None
        cause = "Its model is not known" if self._found.hides_model else "The file names no model"
        cause = f"The model '{shown(name)}' {fault}" if name else cause
        self._notes.append(f"{cause}, so {model or 'the default'} is chosen.")
        if name or self._found.hides_model:
            self._losses["model"] = f"{cause}."
        return model

    def _nearest_entry(self) -> catalog.Entry:
        """A distilled model and its base would each be spoilt by the other's steps and guidance."""
        name, cfg = _file_name(self._found), self._found.cfg
        if re.search(r"(?<!de)(?<!de[\W_])turbo", name):
            return catalog.alike("", self._kind, {"is_distilled": True})
        if isinstance(cfg, int | float) and cfg > 1:
            return catalog.alike("", self._kind, {"is_distilled": False})
        return catalog.default(self._kind)

    def _take_size(self) -> None:
        size, multiple = self._found.size, self._family.usual_size_multiple
        self._take("size", size)
        match self._record.get("size"):
            case (int(width), int(height)) if width % multiple or height % multiple:
                width, height = (side - side % multiple for side in (width, height))
                self._take("size", (width, height))
                self._notes.append(
                    f"The size is cut to {width}x{height}, in multiples of {multiple}."
                )

    def _without_tags(self, prompt: str) -> tuple[str, list[tuple[str, object]]]:
        prompt, tags = split_tags(prompt)
        if names := listed(tag.name for tag in tags if tag.has_more):
            self._notes.append(f"A LoRA has one weight here, so only the UNet's is kept: {names}.")
        return prompt, [(tag.name, number(tag.weight or 1)) for tag in tags]

    def _take_prompts(self, prompt: str) -> None:
        found = self._found
        if found.prompt is None:
            self._notes.append("The prompt could not be read from the workflow. Type it again.")
            self._losses["prompts"] = "Its prompt could not be read."
        negative, tags = split_tags(found.negative_prompt or "")
        if tags:
            self._notes.append("LoRA tags in the negative prompt have no effect, and are left out.")
        if "emphasis" in self._options:
            self._take("emphasis", True)
        if "negative_prompt" in self._options:
            self._take("negative_prompt", self._as_read(negative))
            if found.negative_prompt is None:
                self._losses["negative_prompt"] = "Its negative prompt could not be read."
        elif negative.strip():
            title = self._family.title
            self._notes.append(f"{title} takes no negative prompt, so it is left out.")
        self._take("prompt", self._as_read(prompt))

    def _as_read(self, prompt: str) -> str:
        """Without Automatic1111's syntax, for a model that does not read it."""
        if "emphasis" in self._options:
            return prompt.strip()
        if self._found.tool == comfy.TOOL and " BREAK " in prompt:
            self._notes.append("The prompt's parts were encoded apart, and are one text here.")
            prompt = prompt.replace(" BREAK ", " ")
        if re.search(r":\s*+[\d.]++\s*+\)|\bBREAK\b", prompt):
            title = self._family.title
            self._notes.append(f"{title} reads weights such as (word:1.3), and BREAK, as words.")
        return re.sub(r"\\([\\()\[\]])", r"\1", prompt).strip()

    def _take_parts(self) -> None:
        for name, kinds in self._found.parts[:_MOST_LOOKUPS]:
            part = self._look_up(name, kinds, self._family)
            if part.fault:
                what = "VAE" if kinds == ("vae",) else "file" if "vae" in kinds else "text encoder"
                self._notes.append(
                    f"The {what} '{shown(name)}' {part.fault}, so the model's own is used."
                )
            elif self._record.setdefault(part.kind, part.name) != part.name:
                self._notes.append(f"'{shown(name)}' is left out, as another file has its place.")

    def _take_loras(self, wanted: list[tuple[str, object]], most: int | None) -> None:
        loras: dict[str, dict[str, object]] = {}
        surplus = [name for name, _ in wanted[_MOST_LOOKUPS:]]
        faults = []
        for name, weight in wanted[:_MOST_LOOKUPS]:
            subject = f"The LoRA '{shown(name)}'" if name else "A LoRA"
            if isinstance(weight, comfy.Lost):
                file = _File(fault=weight.fault)
            else:
                file = self._look_up(name, ("lora",), self._family)
            if file.fault:
                self._notes.append(f"{subject} {file.fault}, so it is left out.")
                faults.append(f"{subject} {file.fault}.")
                continue
            lora = {"name": file.name, "weight": 1 if weight is None else weight}
            if file.name in loras:
                self._notes.append(f"{subject} is named again. Only its first weight is kept.")
            elif len(loras) == most:
                surplus.append(name)
            elif self._accepts("loras", [lora], subject):
                loras[file.name] = lora
            else:
                faults.append(f"{subject} has a weight that cannot be used.")
        if surplus:
            self._notes.append(f"There is no room for more LoRAs. Left out: {listed(surplus)}.")
            faults.append(f"There is no room for the LoRAs {listed(surplus)}.")
        if faults:
            self._losses["loras"] = " ".join(faults)
        self._take("loras", list(loras.values()))

    def _guidance(self) -> object:
        found, title = self._found, self._family.title
        if not self._family.embeds_guidance:
            return found.cfg
        if found.cfg not in (None, 1):
            # Sites that have one field for guidance put Flux's distilled value in it.
            if found.distilled_guidance is None and found.tool != comfy.TOOL:
                return found.cfg
            self._notes.append(
                f"The CFG scale is left out, as {title} has only distilled guidance."
            )
        return found.distilled_guidance

    def _take_sampler(self) -> None:
        name, schedule = self._found.sampler, self._found.schedule
        if not name:
            return
        by_schedule: dict[str, str] = {
            sampler.schedule: ours
            for ours, sampler in SAMPLERS.items()
            if letters(name) in (letters(sampler.webui_name), letters(sampler.comfy_name))
        }
        if "sampler" not in self._options:
            if letters(name) != "euler" or schedule not in _FLOW_SCHEDULES:
                theirs = shown(f"{name} {schedule}".strip())
                self._notes.append(
                    f"{self._family.title} uses its own Euler sampler here, not {theirs}."
                )
        elif not by_schedule:
            self._notes.append(
                f"The sampler {shown(name)} is not here, so the model's own is used."
            )
        elif (schedule or "normal") in by_schedule:
            self._take("sampler", by_schedule[schedule or "normal"])
        else:
            like = {"exponential": "karras", "simple": "sgm_uniform"}.get(schedule, "normal")
            self._take("sampler", nearest := by_schedule.get(like) or by_schedule["normal"])
            self._notes.append(
                f"{shown(name)} has no {shown(schedule)} schedule here, so {nearest} is chosen."
            )

    def _take_clip_skip(self) -> None:
        if "clip_skip" in self._options:
            self._take("clip_skip", self._found.clip_skip)
        elif self._found.clip_skip not in (None, 1):
            self._notes.append(f"{self._family.title} has no clip skip, so it is left out.")

    def _take_strength(self) -> None:
        strength = self._found.strength
        if "mask" in self._options:
            self._take("strength", 1.0 if strength is None else strength)
            if not self._found.has_mask:
                source = "text alone" if strength is None else "a picture, with no mask"
                self._notes.append(
                    f"It was drawn from {source}. To inpaint, add a picture and a mask."
                )
        elif "strength" in self._options:
            if self._found.has_mask:
                self._notes.append("It was inpainted. For a mask, choose this model under Inpaint.")
            if strength != 1:  # at which nothing is left of the picture
                self._take("strength", strength)
        elif strength not in (None, 1):
            self._notes.append("The strength is left out, as this model takes none.")


def _usual_kind() -> str:
    """Of a picture that gives no sign of its family. Other tools' samplers then mean most."""
    with_samplers = (own for own in PIPELINES if "sampler" in own.options)
    return next(with_samplers, PIPELINES[0]).kinds[-1]


def _file_name(found: Foreign) -> str:
    return re.split(r"[/\\]", found.model.lower())[-1]


def _has_t5(found: Foreign) -> bool:
    return any(part.lower().startswith("t5") for part, _ in found.parts)


def _likely_kind(found: Foreign) -> str | None:
    """Marks come first, since Qwen's workflows borrow nodes that are named for Flux."""
    marked = (own for mark in found.marks for own in PIPELINES if re.search(own.foreign_mark, mark))
    stated = _stated_kind(found)
    is_settled = stated == "flux2" or found.kind == "sdxl" or _has_t5(found)
    pipeline = None if is_settled else next(marked, None)
    kind = pipeline.kinds[0] if pipeline else stated
    if (family := family_of(kind or "")) is None:
        return None
    if found.has_references:
        editors = (own for own in PIPELINES if "images" in own.options)
        return next((k for own in editors for k in own.kinds if k in family.kinds), kind)
    return (pipeline and family.kind_by_name(_file_name(found))) or kind


def _stated_kind(found: Foreign) -> str | None:
    """A Flux node or a T5 tells only that it is some Flux, so then the name says which."""
    stated = found.kind or ("flux" if _has_t5(found) else None)
    name = _file_name(found)
    if found.kind in (None, "flux"):
        name = f"flux {name}" if stated else name
        named = (family.kind_by_name(name) for family in FAMILIES)
        in_folder = "flux" if re.search("flux|schnell", found.model.lower()) else None
        stated = next(filter(None, named), stated or in_folder)
    return stated
