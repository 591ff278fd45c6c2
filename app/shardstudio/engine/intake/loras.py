"""The LoRAs of each prompt of a request, and how they fit its model."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from shardstudio.checkpoints import Stack
from shardstudio.checkpoints.files.headers import read_shapes
from shardstudio.checkpoints.files.kinds import accepted_kind, identify_file
from shardstudio.checkpoints.hub import hub_loras
from shardstudio.checkpoints.hub.sources import local_path
from shardstudio.checkpoints.library import Lookup
from shardstudio.checkpoints.loras.keys import PEFT_STEM, is_lora, peft_config
from shardstudio.checkpoints.loras.matching import Layers, Match
from shardstudio.checkpoints.loras.sizes import LoraSizes, largest_of, lora_sizes
from shardstudio.engine.fleet.profiles import Layouts
from shardstudio.errors import BadInput, ModelError
from shardstudio.models.shapes import Shapes
from shardstudio.requests.prompts.prompt_tags import LoraTag, broken_tag, split_tags
from shardstudio.requests.tasks import Lora, Request

MOST_LORAS = 8


@dataclass(frozen=True)
class RequestLoras:
    prompts: tuple[str, ...]  # without their tags
    by_prompt: tuple[tuple[Lora, ...], ...]  # each source is an absolute path or a Hub id
    sizes: LoraSizes = field(default_factory=dict)
    notices: tuple[str, ...] = ()

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(lora.source for own in self.by_prompt for lora in own))

    @property
    def on_the_hub(self) -> list[str]:
        return [source for source in self.sources if not PurePath(source).is_absolute()]


def loras_of(
    request: Request, stack: Stack, layouts: Layouts, named: Callable[[str], Lookup]
) -> RequestLoras:
    """``named`` looks a tag up among the LoRAs that this user may have."""
    given = [replace(lora, source=_located(lora.source)) for lora in request.loras]
    prompts, by_prompt, notices = [], [], list[str]()
    named = functools.cache(named)
    for prompt in request.prompts:
        words, tags = split_tags(prompt)
        if broken := broken_tag(words):
            raise BadInput(f"The LoRA tag '{broken}' cannot be read. Write <lora:name:0.8>.")
        check_lora_count(len(tags))
        tagged = {lora.source: lora for lora in (_of_tag(tag, named, notices) for tag in tags)}
        loras = (*(lora for lora in given if lora.source not in tagged), *tagged.values())
        check_lora_count(len(loras))
        prompts.append(words)
        by_prompt.append(loras)
    if any(split_tags(text)[1] for text in request.texts[len(prompts) :]):
        notices.append("A LoRA tag in the negative prompt is plain text. Move it to the prompt.")
    found = RequestLoras(tuple(prompts), tuple(by_prompt))
    matches = _matches({source: source for source in found.sources}, stack, layouts)
    for source, match in matches.items():
        notices += _doubts(source, match, stack)
    return replace(found, sizes=_sizes(by_prompt, matches), notices=tuple(dict.fromkeys(notices)))


def sizes_of_copies(
    by_prompt: Iterable[Iterable[Lora]], copies: Mapping[str, Path], stack: Stack, layouts: Layouts
) -> LoraSizes:
    files = {source: str(copy) for source, copy in copies.items()}
    return _sizes(by_prompt, _matches(files, stack, layouts))


def _sizes(by_prompt: Iterable[Iterable[Lora]], matches: Mapping[str, Match]) -> LoraSizes:
    stacks = {tuple(lora.source for lora in own) for own in by_prompt}
    return largest_of(lora_sizes(matches[source] for source in own) for own in stacks)


def check_lora_count(count: int) -> None:
    if count > MOST_LORAS:
        raise BadInput(
            f"There are {count} LoRAs, over the limit of {MOST_LORAS}. Remove some; tags in the "
            "prompt count too."
        )


def _tag_fault(name: str, found: Lookup) -> str | None:
    """Why a tag names no single file, with the remedy."""
    if found.rivals:
        return (
            f"The tag for LoRA {name} could mean any of {found.candidates}. Write one of these "
            "names in it, or remove the tag."
        )
    if found.is_guess:
        return (
            f"The tag for LoRA {name} names no file in that folder. Write {found.candidates} in "
            "it if you mean that one, or remove the tag."
        )
    if not (found.choice or found.unsuited):
        return (
            f"The tag for LoRA {name} names no file that is on offer. Correct the name, put the "
            "file under --models-dir, or remove the tag."
        )
    return None


def _of_tag(tag: LoraTag, named: Callable[[str], Lookup], notices: list[str]) -> Lora:
    found = named(tag.name)
    if fault := _tag_fault(tag.name, found):
        raise BadInput(fault)
    choice = found.choice or found.unsuited  # that one is refused by its true name
    assert choice is not None
    if tag.has_more:
        notices.append(f"The tag for LoRA {tag.name} has several weights. Only the UNet's is used.")
    try:
        weight = float(tag.weight or 1)
    except ValueError:
        raise BadInput(
            f"LoRA weight '{tag.weight}' is not a number. Write <lora:{tag.name}:0.8>."
        ) from None
    return Lora(_located(choice.reference), weight)


def _located(source: str) -> str:
    return source if hub_loras.is_hub_id(source) else str(local_path(source).absolute())


def _matches(files: Mapping[str, str], stack: Stack, layouts: Layouts) -> dict[str, Match]:
    """``files`` says, by source, where to read each."""
    if not files:
        return {}
    shapes = {source: _shapes(file) for source, file in files.items()}
    layers = Layers(stack, layouts.of(stack, (stack.denoiser, *stack.text_encoders)))
    return {source: layers.match(_name(source), shapes[source]) for source in files}


def _shapes(source: str) -> Shapes:
    path = Path(source)
    if not path.is_absolute():
        shapes = hub_loras.lora_shapes(source)
    elif os.path.isfile(path):  # noqa: PTH113 (the name may be too long for a file)
        if not is_lora(shapes := read_shapes(path)):
            accepted_kind(path.name, identify_file(path).kinds, ["lora"])
    else:
        raise ModelError(
            f"LoRA {path.name} was not found. Give the path of a .safetensors file, or a Hub id."
        )
    if not is_lora(shapes):
        raise ModelError(f"{source} is not a LoRA. If it is a checkpoint, give it as the model.")
    return shapes


def _name(source: str) -> str:
    return PurePath(source).name if PurePath(source).is_absolute() else source


def _doubts(source: str, match: Match, stack: Stack) -> Iterator[str]:
    name, path = _name(source), Path(source)
    if match.left_out:
        yield (
            f"LoRA {name} has {len(match.left_out)} tensors that no layer of this model takes, "
            f"such as {match.left_out[0]}. They are left out."
        )
    if match.doubt:
        yield f"LoRA {name} {match.doubt}. Check that it was made for {stack.family.title}."
    if path.is_absolute() and path.stem == PEFT_STEM and not peft_config(path):
        yield (
            f"LoRA {name} has no adapter_config.json beside it, which says how strong it is. Its "
            "alpha is taken to equal its rank."
        )
