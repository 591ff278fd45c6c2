"""From the names that a user gives to a Stack. Only configuration files are downloaded."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from app import catalog
from app.checkpoints.headers import read_shapes
from app.checkpoints.kinds import accepted_kind, class_names, kinds_of
from app.checkpoints.sources import Source, open_source
from app.checkpoints.stack import Part, Stack
from app.checkpoints.variants import weight_files
from app.errors import ModelError
from app.families import FAMILIES, Family, family_of

_MODEL_KINDS = tuple(kind for family in FAMILIES for kind in family.kinds)
_HELPER_SUFFIXES = (".json", ".txt", ".model", ".jinja")
_QUANTISED_SUFFIXES = (".scale_weight", ".weight_scale", ".absmax")


@dataclass(frozen=True)
class Selection:
    """The models of one job, each a catalog name, a Hub id or a path."""

    model: str
    controlnets: tuple[str, ...] = ()
    vae: str | None = None
    base: str | None = None
    kinds: tuple[str, ...] = _MODEL_KINDS  # that the model may be


def describe(selection: Selection) -> Stack:
    """Enough to plan with. Catalog models need no connection and no token."""
    return _StackReader(offline=True, prefer_half=True).stack(selection)


def resolve(selection: Selection, *, prefer_half: bool = True) -> Stack:
    """Enough to load: every part has its files, though they may not be downloaded yet."""
    return _StackReader(offline=False, prefer_half=prefer_half).stack(selection)


@dataclass(frozen=True)
class _StackReader:
    offline: bool
    prefer_half: bool

    def stack(self, selection: Selection) -> Stack:
        entry = catalog.find(selection.model)
        vae = selection.vae or (entry.vae if entry else None)
        stack = self._model(selection.model, selection.kinds, selection.base, ["vae"] * bool(vae))
        family, networks = stack.family, dict(stack.networks)
        if vae:
            networks["vae"] = self._lone_network("vae", vae)
            if networks["vae"].class_name not in family.networks["vae"]:
                raise ModelError(f"That VAE is not one for {family.title}. Use the model's own.")
        if selection.controlnets and not family.takes_controlnets:
            raise ModelError(
                f"{family.title} takes no ControlNet. Leave the control out, or choose a FLUX.1 "
                "model."
            )
        for index, reference in enumerate(selection.controlnets):
            name = "controlnet_2" if index else "controlnet"
            networks[name] = self._lone_network("controlnet", reference)
        for name, part in networks.items():
            class_name, config = family.as_loaded(name, part.class_name, part.config)
            networks[name] = replace(part, class_name=class_name, config=config)
        stack = replace(stack, networks=networks)
        family.check(stack.configs)
        return stack

    def _open(self, reference: str, wanted: Sequence[str]) -> tuple[str, Source | dict[str, Part]]:
        """The kind that it serves as, and its files, or else the catalog's networks."""
        entry = catalog.find(reference)
        if entry:
            kind = accepted_kind(entry.name, [entry.kind], wanted)
            if entry.architecture and self.offline:
                return kind, _catalog_networks(entry)
        source = open_source(entry.repo if entry else reference)
        return accepted_kind(source.name, kinds_of(source), wanted), source

    def _model(
        self, reference: str, wanted: Sequence[str], base: str | None, replaced: Collection[str]
    ) -> Stack:
        kind, source = self._open(reference, wanted)
        family = family_of(kind)
        assert family is not None
        if isinstance(source, dict):
            helpers = {name: Part("") for name in (*family.tokenizers, "scheduler")}
            return Stack(family, kind, source, helpers, 1024, dict(family.catalog_options))
        if source.is_single_file:
            return replace(self._single_file(family, source, base, replaced), kind=kind)
        index = source.read_json("model_index.json")
        classes, networks = class_names(index), {}
        for name in family.networks:
            files = () if name in replaced else weight_files(source, f"{name}/", self.prefer_half)
            config = source.read_json(f"{name}/config.json")
            networks[name] = Part(classes[name], config, source, files)
        helpers = {
            name: _helper(source, name, classes) for name in (*family.tokenizers, "scheduler")
        }
        size = family.native_size({name: part.config for name, part in networks.items()})
        options = {name: index[name] for name in family.pipeline_options if name in index}
        return Stack(family, kind, networks, helpers, size, options)

    def _single_file(
        self, family: Family, source: Source, base: str | None, replaced: Collection[str]
    ) -> Stack:
        """The base model, with the networks that the file holds in place of its own."""
        shapes = read_shapes(source.path(source.name))
        if any(key.endswith(_QUANTISED_SUFFIXES) for key in shapes):
            raise ModelError(
                f"{source.name} is quantised with scales, which is not supported. Use its bf16 or "
                "plain fp8 release; --fp8 saves the same memory."
            )
        base = base or family.default_base(shapes)
        if Path(base).suffix == ".safetensors":
            raise ModelError("base must be a diffusers folder or Hub id, not another single file.")
        stack = self._model(base, tuple(family.kinds), None, {family.denoiser, *replaced})
        networks = dict(stack.networks)
        for name, changes in family.networks_in_file(shapes).items():
            networks[name] = replace(
                networks[name],
                config={**networks[name].config, **changes},
                source=source,
                files=tuple(source.sizes),
                single_file=True,
            )
        return replace(stack, networks=networks)

    def _lone_network(self, kind: str, reference: str) -> Part:
        _, source = self._open(reference, [kind])
        if isinstance(source, dict):
            return source[kind]
        config = source.read_json("config.json")
        return Part(
            config["_class_name"], config, source, weight_files(source, "", self.prefer_half)
        )


def _catalog_networks(entry: catalog.Entry) -> dict[str, Part]:
    configs = {name: catalog.architectures()[key] for name, key in entry.architecture.items()}
    return {
        name: Part(config["_class_name"], config, catalog_entry=entry.name)
        for name, config in configs.items()
    }


def _helper(source: Source, name: str, classes: dict[str, str]) -> Part:
    if name not in classes:
        raise ModelError(f"{source.name} has no standard {name}. Custom code is not run.")
    in_folder = (file for file in source.sizes if file.startswith(f"{name}/"))
    files = tuple(file for file in in_folder if file.endswith(_HELPER_SUFFIXES))
    config_file = "scheduler_config.json" if name == "scheduler" else "tokenizer_config.json"
    return Part(classes[name], source.read_json(f"{name}/{config_file}"), source, files)
