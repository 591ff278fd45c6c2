"""From the names that a user gives to a Stack. Only configuration files are downloaded."""

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.files import single_files
from shardstudio.checkpoints.files.assumptions import Assumption, assume
from shardstudio.checkpoints.files.headers import read_metadata
from shardstudio.checkpoints.files.kinds import accepted_kind, class_names, class_of, identify
from shardstudio.checkpoints.files.variants import weight_files
from shardstudio.checkpoints.hub.repos import Unreachable
from shardstudio.checkpoints.hub.sources import Source, local_path, open_source
from shardstudio.checkpoints.stack import Part, Stack
from shardstudio.errors import ModelError
from shardstudio.families import FAMILIES, Family, family_of, titles
from shardstudio.models.family import Variant
from shardstudio.models.shapes import Config

_MODEL_KINDS = tuple(kind for family in FAMILIES for kind in family.kinds)
_HELPER_SUFFIXES = (".json", ".txt", ".model", ".jinja")
# The components that may be given alone, with the words for each.
PARTS = {"text_encoder": "text encoder", "text_encoder_2": "second text encoder", "vae": "VAE"}


@dataclass(frozen=True)
class Selection:
    """The models of one job, each a catalog name, a Hub id or a path."""

    model: str
    controlnets: tuple[str, ...] = ()
    vae: str | None = None
    base: str | None = None
    kinds: tuple[str, ...] = _MODEL_KINDS  # that the model may be
    text_encoder: str | None = None
    text_encoder_2: str | None = None
    variant: str | None = None  # in place of the one that a single file would be taken as

    @property
    def parts(self) -> dict[str, str]:
        """By component, those that replace the model's own."""
        return {name: getattr(self, name) for name in PARTS if getattr(self, name)}

    def with_parts(self, parts: Mapping[str, Any]) -> Self:
        return replace(self, **parts)


def describe(selection: Selection) -> Stack:
    """Enough to plan with. Catalog models need no connection and no token."""
    return _checked(unchecked(selection))


def unchecked(selection: Selection) -> Stack:
    """As ``describe`` gives it, whether or not its parts suit each other."""
    return _StackReader(offline=True, prefer_half=True).stack(selection)


def resolve(selection: Selection, *, prefer_half: bool = True) -> Stack:
    """Enough to load: every part has its files, though they may not be downloaded yet."""
    return _checked(_StackReader(offline=False, prefer_half=prefer_half).stack(selection))


def assumption_of(selection: Selection) -> Assumption | None:
    """None unless the model is a single file whose shapes several variants have."""
    return _StackReader(offline=True, prefer_half=True).assumption(selection)


def kind_of_model(reference: str, wanted: Sequence[str]) -> str:
    return _StackReader(offline=True, prefer_half=True).open(reference, wanted)[0]


def _checked(stack: Stack) -> Stack:
    stack.family.check(stack.configs)
    return stack


def _check_base_exists(base: str) -> None:
    """For a model that needs none, too. Any kind will do: the page keeps Base as Model changes."""
    is_bare_name = local_path(base).name == base  # which is all that a picture records of a folder
    if not (is_bare_name or catalog.find(base)):
        with contextlib.suppress(Unreachable):
            open_source(base)


@dataclass(frozen=True)
class _StackReader:
    offline: bool
    prefer_half: bool

    def stack(self, selection: Selection) -> Stack:
        if selection.base:
            _check_base_exists(selection.base)
        entry = catalog.find(selection.model)
        parts = ({"vae": entry.vae} if entry and entry.vae else {}) | selection.parts
        if assumption := self.assumption(selection):
            assumption.check(selection.kinds)
        stack = self._model(selection.model, selection.kinds, selection.base, parts)
        if assumption:
            stack = _as_variant(stack, assumption.taken)
        elif selection.variant:
            raise ModelError("The model's files tell what it is. Leave the variant out.")
        family, networks = stack.family, dict(stack.networks)
        for name, reference in parts.items():
            if name not in networks:
                raise ModelError(f"{family.title} has no {PARTS[name]}. Leave it out.")
            networks[name] = self._lone_network(name, reference, _template(stack, name), family)
            if not family.takes(name, networks[name].class_name):
                raise ModelError(
                    f"That {PARTS[name]} is not one for {family.title}. Use the model's own."
                )
        networks |= self._controlnets(stack, selection.controlnets)
        for name, part in networks.items():
            class_name, config = family.as_loaded(name, part.class_name, part.config)
            networks[name] = replace(part, class_name=class_name, config=config)
        return replace(stack, networks=networks)

    def _controlnets(self, stack: Stack, references: Sequence[str]) -> dict[str, Part]:
        family, nets = stack.family, {}
        if references and not family.controlnets:
            others = titles(tuple(other for other in FAMILIES if other.controlnets))
            raise ModelError(
                f"{family.title} takes no ControlNet. Leave the control out, or choose a model of "
                f"{others}."
            )
        template = Part("", family.controlnet_template(stack.networks[family.denoiser].config))
        for name, reference in zip(("controlnet", "controlnet_2"), references, strict=False):
            nets[name] = self._lone_network("controlnet", reference, template, family)
            if not family.takes("controlnet", nets[name].class_name):
                usual = catalog.default("controlnet", family=family.name).name
                raise ModelError(
                    f"That ControlNet is not one for {family.title}. Choose another, such as "
                    f"{usual}."
                )
        return nets

    def assumption(self, selection: Selection) -> Assumption | None:
        file = local_path(selection.model)
        # Unlike Path.is_file, it takes a name that is too long for a file.
        if catalog.find(selection.model) or not os.path.isfile(file):  # noqa: PTH113
            return None
        kind, source = self.open(selection.model, selection.kinds)
        family = family_of(kind)
        assert family is not None and isinstance(source, Source)
        if not (variants := family.variants_of_file(single_files.file_shapes(source))):
            return None

        def base_options() -> Config:
            return self._base(family, selection.base, source, ()).options if selection.base else {}

        return assume(file, variants, selection.kinds, selection.variant, base_options)

    def open(self, reference: str, wanted: Sequence[str]) -> tuple[str, Source | catalog.Entry]:
        """The kind that it serves as, and its files, unless the catalog's entry is enough."""
        entry = catalog.find(reference)
        if entry:
            kind = accepted_kind(entry.name, [entry.kind], wanted)
            if entry.files or (entry.architecture and self.offline):
                return kind, entry
        source = open_source(entry.repo if entry else reference)
        return accepted_kind(source.name, identify(source).kinds, wanted), source

    def _model(
        self, reference: str, wanted: Sequence[str], base: str | None, replaced: Collection[str]
    ) -> Stack:
        kind, source = self.open(reference, wanted)
        family = family_of(kind)
        assert family is not None
        if isinstance(source, catalog.Entry):
            return replace(self._of_entry(family, source, replaced), kind=kind)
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
        configs = {name: part.config for name, part in (networks | helpers).items()}
        options = family.options_of_folder(source.name, index, configs)
        return Stack(family, kind, networks, helpers, family.native_size(configs), options)

    def _of_entry(self, family: Family, entry: catalog.Entry, replaced: Collection[str]) -> Stack:
        stack = _catalog_stack(family, entry)
        if not entry.files:
            return stack
        networks = dict(stack.networks)
        for name in entry.files.keys() - set(replaced):
            file = entry.files[name]
            networks[name] = single_files.catalog_file(
                name, file, networks[name], family, self.offline
            )
        base = catalog.default(entry.kind).name
        helpers = single_files.open_helpers(family, stack.configs, base, self.offline)
        return replace(stack, networks=networks, helpers=helpers)

    def _single_file(
        self, family: Family, source: Source, base: str | None, replaced: Collection[str]
    ) -> Stack:
        """The networks that the file holds. A base gives the others, and their settings."""
        shapes, usual = single_files.file_shapes(source), None
        held = {
            name: network
            for name, network in single_files.networks_of(source, family).items()
            if name in family.networks and family.takes(name, network.class_name)
        }
        lacking = [name for name in family.networks if name not in {*held, *replaced}]
        if base or lacking or not family.open_tokenizers:
            stack = self._base(family, base or family.default_base(shapes), source, lacking)
        else:
            usual = family.default_base(shapes)
            stack = _catalog_stack(family, catalog.CATALOG[usual])
        networks = dict(stack.networks)
        for name, network in held.items():
            networks[name] = single_files.part_in_file(source, network, _template(stack, name))
        stack = replace(stack, networks=networks)
        helpers = dict(stack.helpers)
        if usual:
            helpers |= single_files.open_helpers(family, stack.configs, usual, self.offline)
        asked = family.scheduler_in_file(shapes, read_metadata(source.path(source.name)))
        scheduler = helpers["scheduler"]
        helpers["scheduler"] = replace(scheduler, config={**scheduler.config, **asked})
        return replace(stack, helpers=helpers)

    def _base(self, family: Family, base: str, file: Source, lacking: Sequence[str]) -> Stack:
        if not catalog.find(base) and open_source(base).is_single_file:
            raise ModelError("The base must be a diffusers folder or Hub id, not a single file.")
        replaced = family.networks.keys() - set(lacking)
        try:
            return self._model(base, tuple(family.kinds), None, replaced)
        except (ModelError, Unreachable) as error:
            if not catalog.find(base):
                raise
            if words := " or ".join(PARTS[name] for name in lacking):
                fault = f"holds no {words}. Put what it lacks under --models-dir, or else its base"
            else:
                fault = "lacks only a tokenizer and settings. Its base"
            raise type(error)(f"{file.name} {fault} must supply that: {error}") from None

    def _lone_network(self, kind: str, reference: str, template: Part, family: Family) -> Part:
        _, source = self.open(reference, [kind])
        if isinstance(source, catalog.Entry):
            part = _catalog_networks(source)[kind]
            if not (source.files and family.takes(kind, part.class_name)):
                return part
            return single_files.catalog_file(kind, source.files[kind], part, family, self.offline)
        if source.is_single_file:
            held = single_files.networks_of(source, family)[kind]
            return single_files.part_in_file(source, held, template)
        config = source.read_json("config.json")
        return Part(class_of(config), config, source, weight_files(source, "", self.prefer_half))


def _as_variant(stack: Stack, variant: Variant) -> Stack:
    def changed(parts: Mapping[str, Part]) -> dict[str, Part]:
        return {
            name: replace(part, config={**part.config, **variant.configs.get(name, {})})
            for name, part in parts.items()
        }

    return replace(
        stack,
        networks=changed(stack.networks),
        helpers=changed(stack.helpers),
        options={**stack.options, **variant.options},
        variant=variant.name,
    )


def _template(stack: Stack, component: str) -> Part:
    """The model's own part, unless that is a tiny VAE, whose settings suit no other."""
    own = stack.networks[component]
    if own.class_name != "AutoencoderTiny":
        return own
    return _catalog_networks(catalog.default(stack.kind))[component]


def _catalog_stack(family: Family, entry: catalog.Entry) -> Stack:
    helpers = dict.fromkeys((*family.tokenizers, "scheduler"), Part("", catalog_entry=entry.name))
    return Stack(family, entry.kind, _catalog_networks(entry), helpers, 1024, dict(entry.options))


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
    config = source.read_json(f"{name}/{config_file}")
    # Of a processor only the tokenizer is read, since the rest would need torchvision.
    class_name = str(config.get("tokenizer_class")) if name == "processor" else classes[name]
    return Part(class_name, config, source, files)
