"""Parts that come from single files, which bring no configuration, tokenizer or scheduler."""

from collections.abc import Mapping
from dataclasses import replace

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.files.contents import Held
from shardstudio.checkpoints.files.kinds import held_in
from shardstudio.checkpoints.formats.quantised import assumed_gguf, measured
from shardstudio.checkpoints.formats.stored import read_stored
from shardstudio.checkpoints.hub.hub_cache import is_cached
from shardstudio.checkpoints.hub.repos import Unreachable
from shardstudio.checkpoints.hub.sources import Source, cached_source, folder_source, hub_files
from shardstudio.checkpoints.stack import Part
from shardstudio.families import NETWORK_CLASSES, Family
from shardstudio.models.family import Configs, OpenTokenizer
from shardstudio.models.shapes import Shapes
from shardstudio.settings import ASSETS


def file_shapes(source: Source) -> Shapes:
    (file,) = source.sizes
    return {key: weight.shape for key, weight in read_stored(source.path(file)).items()}


def networks_of(source: Source, family: Family) -> dict[str, Held]:
    """By component. Where several classes could load one, it has the family's first."""
    (file,) = source.sizes
    held = held_in(file, file_shapes(source))
    own = [network.name for listed in family.classes.values() for network in listed]
    preferred = (network for name in own[::-1] for network in held if network.class_name == name)
    return {network.component: network for network in (*held, *preferred)}


def part_in_file(source: Source, held: Held, template: Part) -> Part:
    """``template`` gives the settings that no shape tells, such as a VAE's scale."""
    network = NETWORK_CLASSES[held.class_name]
    config = network.settings(template.config, held.config)
    files = tuple(source.sizes)
    part = Part(held.class_name, config, source, files, single_file=True, prefix=held.prefix)
    stored = part.stored()
    quantised = measured(stored, network.blocks) if network.quantised_releases else None
    return replace(part, quantised=quantised, file_bytes=sum(w.size_bytes for w in stored.values()))


def catalog_file(
    component: str, wanted: catalog.HubFile, template: Part, family: Family, offline: bool
) -> Part:
    """By its own header once it is here. Until then, the catalog says how it is packed."""
    cached = cached_source(wanted.repo)
    if cached and wanted.file in cached.sizes:
        source = hub_files(wanted.repo, [wanted.file])
        return part_in_file(source, networks_of(source, family)[component], template)
    blocks = NETWORK_CLASSES[template.class_name].blocks
    quantised = assumed_gguf(wanted.form, blocks, template.config) if wanted.form else None
    part = replace(template, single_file=True, quantised=quantised, file_bytes=wanted.size_bytes)
    if offline:
        return part
    source = hub_files(wanted.repo, [wanted.file])
    return replace(part, source=source, files=(wanted.file,), catalog_entry=None)


def open_helpers(family: Family, configs: Configs, base: str, offline: bool) -> Mapping[str, Part]:
    """The tokenizers and the scheduler, with no token."""
    helpers = {"scheduler": Part(*family.scheduler(configs))}
    for name, tokenizer in family.open_tokenizers.items():
        helpers[name] = _tokenizer(name, tokenizer, catalog.CATALOG[base].repo, offline)
    return helpers


def _tokenizer(name: str, tokenizer: OpenTokenizer, base_repo: str, offline: bool) -> Part:
    part = Part(tokenizer.class_name, tokenizer.options, files=tokenizer.files, single_file=True)
    if (ASSETS / tokenizer.source).is_dir():
        return replace(part, source=folder_source("the app's assets", ASSETS / tokenizer.source))
    cached, in_base = cached_source(base_repo), tuple(f"{name}/{file}" for file in part.files)
    if cached and all(file in cached.sizes for file in in_base):  # so that it works offline
        return replace(part, source=hub_files(base_repo, in_base), files=in_base)
    if offline and not is_cached(tokenizer.source, part.files):
        return replace(part, files=())
    try:
        return replace(part, source=hub_files(tokenizer.source, part.files))
    except Unreachable as error:
        raise Unreachable(
            f"{tokenizer_title(part)} is missing, as no single file holds one. {error}"
        ) from None


def tokenizer_title(part: Part) -> str:
    return f"{part.class_name.removesuffix('Tokenizer')}'s tokenizer"
