"""From the names that a user gives to a Stack. Only configuration files are downloaded."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from app import catalog
from app.checkpoints import single_file
from app.checkpoints.compatibility import check_compatible
from app.checkpoints.headers import read_shapes
from app.checkpoints.sources import Source, incomplete, open_source
from app.checkpoints.stack import Part, Stack, vae_scale
from app.errors import ModelError

_VAES = ("AutoencoderKL", "AutoencoderTiny")
_CLASSES: dict[str, dict[str, tuple[str, ...]]] = {
    "flux": {
        "transformer": ("FluxTransformer2DModel",),
        "text_encoder": ("CLIPTextModel",),
        "text_encoder_2": ("T5EncoderModel",),
        "vae": _VAES,
    },
    "inpaint": {
        "unet": ("UNet2DConditionModel",),
        "text_encoder": ("CLIPTextModel",),
        "text_encoder_2": ("CLIPTextModelWithProjection",),
        "vae": _VAES,
    },
    "controlnet": {"controlnet": ("FluxControlNetModel",)},
    "vae": {"vae": _VAES},
}
_TITLES = {
    "flux": "a Flux model",
    "inpaint": "an SDXL model",
    "controlnet": "a Flux ControlNet",
    "vae": "a VAE",
    "depth": "a depth model",
    "lora": "a LoRA",
}
_HELPER_CONFIGS = {
    "tokenizer": "tokenizer_config.json",
    "tokenizer_2": "tokenizer_config.json",
    "scheduler": "scheduler_config.json",
}
_PIPELINE_OPTIONS = ("force_zeros_for_empty_prompt", "requires_aesthetics_score")


@dataclass(frozen=True)
class Selection:
    """The models of one pipeline, each a catalog name, a Hub id or a path."""

    kind: str
    model: str
    controlnets: tuple[str, ...] = ()
    vae: str | None = None
    base: str | None = None


def describe(selection: Selection) -> Stack:
    """Enough to plan with. Catalog models need no connection and no token."""
    return _Resolver(offline=True, prefer_half=True).stack(selection)


def resolve(selection: Selection, *, prefer_half: bool = True) -> Stack:
    """Enough to load: every part has its files, though they may not be downloaded yet."""
    return _Resolver(offline=False, prefer_half=prefer_half).stack(selection)


def kind_of_folder(source: Source) -> str | None:
    if "model_index.json" in source.sizes:
        found = _class_names(source.read_json("model_index.json"))
        kinds = ("flux", "inpaint")
    elif "config.json" in source.sizes:
        found = dict.fromkeys(
            ("controlnet", "vae"), source.read_json("config.json").get("_class_name")
        )
        kinds = ("controlnet", "vae")
    else:
        return None
    return next((k for k in kinds if all(found.get(n) in c for n, c in _CLASSES[k].items())), None)


def _class_names(index: dict) -> dict:
    """Only the two libraries count: any other entry names code inside the repository."""
    return {
        name: entry[1]
        for name, entry in index.items()
        if isinstance(entry, list) and len(entry) == 2 and entry[0] in ("diffusers", "transformers")
    }


def _wrong_kind(name: str, wanted: str, found: str | None) -> ModelError:
    what = f"is {_TITLES[found]}, not" if found else "is not in a format that can be loaded as"
    example = catalog.default(wanted).name
    return ModelError(
        f"{name} {what} {_TITLES[wanted]}. Choose one in diffusers format, such as {example}."
    )


@dataclass(frozen=True)
class _Resolver:
    offline: bool
    prefer_half: bool

    def stack(self, selection: Selection) -> Stack:
        entry = catalog.find(selection.model)
        vae = selection.vae or (entry.vae if entry else None)
        stack = self._pipeline(
            selection.kind, selection.model, selection.base, {"vae"} if vae else set()
        )
        networks = dict(stack.networks)
        if vae:
            networks["vae"] = self._lone_network("vae", vae)
        for index, reference in enumerate(selection.controlnets):
            name = "controlnet_2" if index else "controlnet"
            networks[name] = self._lone_network("controlnet", reference)
        stack = replace(stack, networks=networks)
        check_compatible(stack)
        return stack

    def _open(self, kind: str, reference: str) -> Source | dict[str, Part]:
        entry = catalog.find(reference)
        if entry and entry.kind != kind:
            raise _wrong_kind(entry.name, kind, entry.kind)
        if not (entry and entry.architecture and self.offline):
            return open_source(entry.repo if entry else reference)
        configs = {name: catalog.architectures()[key] for name, key in entry.architecture.items()}
        return {
            name: Part(config["_class_name"], config, catalog_entry=entry.name)
            for name, config in configs.items()
        }

    def _pipeline(
        self, kind: str, reference: str, base: str | None, replaced: Collection[str]
    ) -> Stack:
        source = self._open(kind, reference)
        if isinstance(source, dict):
            return Stack(kind, source, {name: Part("") for name in _HELPER_CONFIGS}, 1024)
        if source.folder and list(source.sizes) == [source.name]:
            return self._single_file(kind, source, base, replaced)
        if (found := kind_of_folder(source)) != kind:
            raise _wrong_kind(source.name, kind, found)
        index = source.read_json("model_index.json")
        classes, networks, helpers = _class_names(index), {}, {}
        for name in _CLASSES[kind]:
            files = () if name in replaced else self._weight_files(source, f"{name}/")
            config = source.read_json(f"{name}/config.json")
            networks[name] = Part(classes[name], config, source, files)
        for name, config_file in _HELPER_CONFIGS.items():
            if name not in classes:
                raise ModelError(f"{source.name} has no standard {name}. Custom code is not run.")
            files = tuple(
                file
                for file in source.sizes
                if file.startswith(f"{name}/") and file.endswith((".json", ".txt", ".model"))
            )
            config = source.read_json(f"{name}/{config_file}")
            helpers[name] = Part(classes[name], config, source, files)
        vae = networks["vae"].config
        size = vae.get("sample_size", 1024)
        if "unet" in networks:
            size = (networks["unet"].config.get("sample_size") or 128) * vae_scale(vae)
        options = {name: index[name] for name in _PIPELINE_OPTIONS if name in index}
        return Stack(kind, networks, helpers, size, options)

    def _single_file(
        self, kind: str, source: Source, base: str | None, replaced: Collection[str]
    ) -> Stack:
        shapes = read_shapes(source.path(source.name))
        if (found := single_file.kind_of(shapes)) != kind:
            raise _wrong_kind(source.name, kind, found)
        denoiser = next(iter(_CLASSES[kind]))
        base = base or single_file.default_base(shapes)
        if Path(base).suffix == ".safetensors":
            raise ModelError("base must be a diffusers folder or Hub id, not another single file.")
        stack = self._pipeline(kind, base, None, {denoiser, *replaced})
        own = single_file.parts(source, shapes, dict(stack.networks))
        return replace(stack, networks={**stack.networks, **own})

    def _lone_network(self, kind: str, reference: str) -> Part:
        source = self._open(kind, reference)
        if isinstance(source, dict):
            return source[kind]
        if (found := kind_of_folder(source)) != kind:
            raise _wrong_kind(source.name, kind, found)
        config = source.read_json("config.json")
        return Part(config["_class_name"], config, source, self._weight_files(source, ""))

    def _weight_files(self, source: Source, folder: str) -> tuple[str, ...]:
        variants = (".fp16", "", ".bf16") if self.prefer_half else ("", ".bf16", ".fp16")
        for variant in variants:
            for stem in (f"{folder}diffusion_pytorch_model", f"{folder}model"):
                if files := _variant_files(source, stem, variant):
                    for file in files if source.folder else ():
                        read_shapes(source.path(file), source.name)
                    return files
        if any(f.startswith(folder) and f.endswith((".bin", ".ckpt", ".pt")) for f in source.sizes):
            raise ModelError(
                f"{source.name} has no safetensors weights in /{folder}. Other formats can run "
                "code when opened, so they are not loaded; convert it, or get another release."
            )
        raise incomplete(source.name, f"/{folder} has no weights")


def _variant_files(source: Source, stem: str, variant: str) -> tuple[str, ...]:
    for index in (
        f"{stem}.safetensors.index{variant}.json",
        f"{stem}.safetensors{variant}.index.json",
    ):
        if index in source.sizes:
            folder = stem[: stem.rfind("/") + 1]
            shards = sorted(set(source.read_json(index).get("weight_map", {}).values()))
            files = tuple(folder + shard for shard in shards)
            if missing := [file for file in files if file not in source.sizes]:
                raise incomplete(source.name, f"{missing[0]} is missing")
            return files
    file = f"{stem}{variant}.safetensors"
    return (file,) if file in source.sizes else ()
