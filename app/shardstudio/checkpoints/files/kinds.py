"""Tells what kind of model a folder or a single file is, and refuses one of the wrong kind."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.files.contents import Held, is_lone, networks_in
from shardstudio.checkpoints.files.unsupported import refuse_known
from shardstudio.checkpoints.formats import Stored
from shardstudio.checkpoints.formats.stored import read_stored
from shardstudio.checkpoints.hub.sources import Source
from shardstudio.checkpoints.loras.keys import is_lora
from shardstudio.checkpoints.loras.matching import lora_families
from shardstudio.errors import ModelError
from shardstudio.families import FAMILIES, NETWORK_CLASSES, Family, family_of, titles
from shardstudio.models.qwen_text import language_config
from shardstudio.models.shapes import Shapes, under

_PARTS = ("controlnet", "vae", "text_encoder", "text_encoder_2")  # that may be given alone
_SAMPLE_BYTES = 4096
_TITLES = {
    **{kind: title for family in FAMILIES for kind, title in family.kinds.items()},
    "controlnet": "a ControlNet",
    "vae": "a VAE",
    "text_encoder": "a first text encoder (CLIP-L or Qwen)",
    "text_encoder_2": "a second text encoder (T5 or CLIP-G)",
    "depth": "a depth model",
    "person": "a model that finds people",
    "pose": "a pose model",
    "select": "a model that selects objects",
    "lora": "a LoRA",
}


class Identity(NamedTuple):
    kinds: tuple[str, ...] = ()  # that it may be, the likeliest first; none if it cannot be loaded
    families: tuple[str, ...] = ()  # that a part or a LoRA may serve; none if that is not known


def identify(source: Source) -> Identity:
    """Raises ModelError for what is known, but cannot be loaded."""
    if source.is_single_file:
        return identify_file(source.path(source.name))
    if "model_index.json" in source.sizes:
        return Identity(_kinds_of_pipeline(source))
    if "config.json" in source.sizes:
        found = class_of(source.read_json("config.json"))
        kinds = (kind for kind in _PARTS if any(own.takes(kind, found) for own in FAMILIES))
        return _as_parts([(kind, found) for kind in kinds])
    return Identity()


def identify_file(path: Path) -> Identity:
    stored = read_stored(path)
    shapes = {key: weight.shape for key, weight in stored.items()}
    if is_lora(shapes):
        return Identity(("lora",), lora_families(path.name, shapes))
    held = held_in(path.name, shapes)
    if any(network.component == "controlnet" for network in held):
        _refuse_faults(path, stored, held[0])
        return _as_parts([("controlnet", held[0].class_name)])
    if kinds := tuple(kind for family in FAMILIES for kind in family.kinds_of_file(shapes)):
        formats = {weight.format for weight in stored.values()}
        forms = {own.name for own in formats if not (own.is_native or own.is_int8)}
        if forms and not NETWORK_CLASSES[held[0].class_name].quantised_releases:
            raise ModelError(
                f"{path.name} is {_TITLES[kinds[0]]} quantised as {min(forms)}, which is not "
                "supported. Use its fp16 release; --fp8 halves its memory."
            )
        return Identity(kinds)
    if not is_lone(held, shapes):
        return Identity()
    identity = _as_parts([(network.component, network.class_name) for network in held])
    suited = (own.name for own in FAMILIES if _has_published_size(own, held[0]))
    families = tuple(name for name in suited if name in identity.families)
    return identity._replace(families=families or identity.families)


def _has_published_size(family: Family, part: Held) -> bool:
    """Several families' VAEs share a class, and so do their text encoders."""
    if part.component == "vae":
        return family.latent_channels == part.config.get("latent_channels")
    return language_config(part.config).get("hidden_size") in family.text_widths


def _refuse_faults(path: Path, stored: Mapping[str, Stored], network: Held) -> None:
    def is_zero(key: str) -> bool:
        data = stored[network.prefix + key].data
        with path.open("rb") as file:
            file.seek(data.start)
            return not any(file.read(min(data.end - data.start, _SAMPLE_BYTES)))

    shapes = under(network.prefix, {key: weight.shape for key, weight in stored.items()})
    if fault := NETWORK_CLASSES[network.class_name].fault(path.name, shapes, is_zero):
        raise ModelError(f"{path.name} {fault}")


def held_in(name: str, shapes: Shapes) -> list[Held]:
    refuse_known(name, shapes)
    try:
        return networks_in(shapes)
    except ModelError as error:
        raise ModelError(str(error).replace("The model", name, 1)) from None
    except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else "a tensor has an odd shape"
        raise ModelError(
            f"{name} is incomplete, or a model of an unknown design: {fault}. Use another release."
        ) from None


def _as_parts(roles: Sequence[tuple[str, Any]]) -> Identity:
    families = (
        family.name
        for family in FAMILIES
        if any(family.takes(kind, class_name) for kind, class_name in roles)
    )
    return Identity(tuple(dict(roles)), tuple(families))


def class_of(config: Mapping[str, Any]) -> Any:
    """From the config.json of diffusers or of transformers."""
    listed = config.get("architectures")
    return str(
        config.get("_class_name") or (listed[0] if isinstance(listed, list) and listed else "")
    )


def _kinds_of_pipeline(source: Source) -> tuple[str, ...]:
    index = source.read_json("model_index.json")
    found = class_names(index)
    for family in FAMILIES:
        if all(family.takes(name, found.get(name)) for name in family.networks):
            denoiser = source.read_json(f"{family.denoiser}/config.json")
            return (family.kind_of_folder(source.name, index.get("_class_name"), denoiser),)
    if index.get("requires_aesthetics_score"):
        raise ModelError(
            f"{source.name} is the SDXL refiner, which is not supported. Use an SDXL base or "
            "inpainting model."
        )
    raise ModelError(
        f"{source.name} is not in a format that can be loaded: it is a {index.get('_class_name')} "
        f"with other networks than those of {titles()}. Use one of those."
    )


def class_names(index: Mapping[str, Any]) -> dict[str, str]:
    """Only the two libraries count: any other entry names code inside the repository."""
    return {
        name: entry[1]
        for name, entry in index.items()
        if isinstance(entry, list) and len(entry) == 2 and entry[0] in ("diffusers", "transformers")
    }


def accepted_kind(name: str, found: Sequence[str], wanted: Sequence[str]) -> str:
    """The wanted kind that a model of one of the found kinds serves as."""
    others = [family.also_serves_as.get(kind) for kind in found if (family := family_of(kind))]
    for kind in (*found, *others):
        if kind and kind in wanted:
            return kind
    what = f"is {_TITLES[found[0]]}, not" if found else "is not in a format that can be loaded as"
    *first, last = (_TITLES[kind] for kind in wanted)
    listed = f"{', '.join(first)} or {last}" if first else last
    usable = [entry for entry in catalog.CATALOG.values() if entry.kind in wanted]
    related = [entry for entry in usable if found and family_of(entry.kind) == family_of(found[0])]
    examples = related or usable
    remedy = f"Choose another, such as {examples[0].name}." if examples else "Choose another."
    if "vae" in wanted:  # none in the catalog suits every family
        remedy = "Choose another, or leave it out to use the model's own."
    raise ModelError(f"{name} {what} {listed}. {remedy}")
