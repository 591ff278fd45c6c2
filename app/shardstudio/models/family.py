"""What the app knows about a family of models without torch. Its other half is in the worker."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from shardstudio.errors import ModelError

Config = Mapping[str, Any]
Configs = Mapping[str, Config]  # by component
Shapes = Mapping[str, tuple[int, ...]]  # of a file's tensors, by name

VAES = ("AutoencoderKL", "AutoencoderTiny")
DENOISER_PREFIX = "model.diffusion_model."  # the usual one in a single file
_PREFIXES = (DENOISER_PREFIX, "diffusion_model.", "model.", "transformer.", "unet.", "controlnet.")
FIRST_LAYERS = ("img_in", "x_embedder", "input_blocks.0.0", "conv_in")  # of a denoiser


class OpenTokenizer(NamedTuple):
    """One that needs no token."""

    class_name: str
    source: str  # a folder of the assets, or a Hub id
    files: tuple[str, ...]
    options: Config


class Variant(NamedTuple):
    """One of several models whose files have the same shapes."""

    name: str  # as --variant takes it
    title: str
    kind: str
    in_name: str  # a pattern that gives it away in a file's name
    options: Config = MappingProxyType({})  # of its pipeline
    refusal: str = ""  # if it is not supported


def clip_tokenizer(pad_token: str = "<|endoftext|>") -> OpenTokenizer:
    options = {"model_max_length": 77, "pad_token": pad_token}
    return OpenTokenizer("CLIPTokenizer", "tokenizers/clip", ("vocab.json", "merges.txt"), options)


class Family(ABC):
    """Models that share their components' classes, and so can share a loaded pipeline."""

    name: str
    title: str
    worker: str  # the module of its other half
    # Its kinds of model, each with the words for it. A pipeline lists the kinds that it takes.
    kinds: Mapping[str, str]
    also_serves_as: Mapping[str, str] = MappingProxyType({})  # kind -> kind

    networks: Mapping[str, tuple[str, ...]]  # component -> the classes that it may have
    denoiser: str
    text_encoders: tuple[str, ...]
    tokenizers: tuple[str, ...]  # the last one reads the most of a prompt
    # The keys of model_index.json that its diffusers pipelines take.
    pipeline_options: tuple[str, ...] = ()
    catalog_options: Config = MappingProxyType({})  # their values, for planning offline

    half_precision: str  # that its weights were published in
    batches_guidance = False  # classifier-free guidance is one call with a batch of two
    has_block_cache = False
    # For the sequence strategy, by list of blocks: the part of a block's time that an exchange of
    # keys and values runs under. Empty if its tokens cannot be split.
    exchange_overlap: Mapping[str, float] = MappingProxyType({})
    takes_controlnets = False
    # For a single file that has all of its networks. Without these, its base is asked.
    open_tokenizers: Mapping[str, OpenTokenizer] = MappingProxyType({})
    # By component: the names of files that have its shapes, but belong to another family.
    lookalikes: Mapping[str, str] = MappingProxyType({})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    @abstractmethod
    def kind_of_folder(self, name: str, pipeline_class: str | None, denoiser: Config) -> str: ...

    @abstractmethod
    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        """What a single file may be, the likeliest first. Empty if it is not of this family."""

    @abstractmethod
    def default_base(self, shapes: Shapes) -> str:
        """The catalog model that supplies what a single file lacks."""

    @abstractmethod
    def denoiser_in_file(self, shapes: Shapes) -> Config:
        """What a single file's shapes tell of its denoiser's configuration."""

    @abstractmethod
    def lora_fits(self, updates: Shapes) -> bool:
        """Whether a LoRA may be for this family, from the shapes that it updates in a denoiser.

        Their names have underscores for dots. It only sorts the lists, as a job checks each layer.
        """

    @abstractmethod
    def part_fault(self, component: str, configs: Configs) -> str | None:
        """Why a text encoder or a VAE does not suit the denoiser, if it does not."""

    def check(self, configs: Configs) -> None:
        """Raise ModelError for parts that load well but cannot work together."""
        for component in ("vae", *self.text_encoders):
            if fault := self.part_fault(component, configs):
                raise ModelError(fault)

    def scheduler(self, configs: Configs) -> tuple[str, Config]:
        """The class and configuration for a single file that needs no base."""
        raise NotImplementedError(f"{self.title} has no open tokenizers, so its base is asked")

    def scheduler_in_file(self, shapes: Shapes, metadata: Mapping[str, str]) -> Config:
        """The settings that a single file asks of its scheduler."""
        return {}

    def variants_of_file(self, shapes: Shapes) -> tuple[Variant, ...]:
        """Those that have these shapes, the usual one last. Empty if the shapes tell all."""
        return ()

    @abstractmethod
    def size_multiple(self, configs: Configs) -> int: ...

    @abstractmethod
    def text_tokens(self, configs: Configs) -> int: ...

    def native_size(self, configs: Configs) -> int:
        """The side of the square that it was trained on."""
        return configs["vae"].get("sample_size", 1024)

    def as_loaded(self, component: str, class_name: str, config: Config) -> tuple[str, Config]:
        """The class and configuration to build, where a part of the published one is enough."""
        return class_name, config

    def trimmed(self, configs: Configs) -> Configs:
        """The networks whose last blocks feed nothing, each with the settings that drop those."""
        return {}

    def head_counts(self, configs: Configs) -> tuple[int, ...]:
        """Those that the tensor strategy must divide. Empty if it cannot divide this family."""
        return ()

    def divided(self, configs: Configs, ranks: int) -> frozenset[str]:
        """The components whose weights the tensor strategy divides."""
        return frozenset()


def vae_scale(config: Config) -> int:
    levels = config.get("block_out_channels") or config.get("decoder_block_out_channels")
    return 2 ** (len(levels) - 1) if levels else 8


def controlnets(components: Mapping[str, Any]) -> list[str]:
    """They are "controlnet" and "controlnet_2"."""
    return [name for name in components if name.startswith("controlnet")]


def denoiser_prefix(shapes: Shapes) -> str:
    for prefix in _PREFIXES:
        if any(f"{prefix}{layer}.weight" in shapes for layer in FIRST_LAYERS):
            return prefix
    return DENOISER_PREFIX * any(key.startswith(DENOISER_PREFIX) for key in shapes)


def denoiser_shapes(shapes: Shapes) -> Shapes:
    prefix = denoiser_prefix(shapes)
    return {key.removeprefix(prefix): shape for key, shape in shapes.items()}


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {key[len(prefix) :]: shape for key, shape in shapes.items() if key.startswith(prefix)}


def shape_of(shapes: Shapes, *layers: str) -> tuple[int, ...]:
    """Of the weight of a layer that has several names. Raises KeyError if there is none."""
    keys = [f"{layer}.{end}" for layer in layers for end in ("weight", "scale")]
    return shapes[next((key for key in keys if key in shapes), keys[0])]


def block_count(shapes: Shapes, blocks: str) -> int:
    return len({key.partition(".")[0] for key in under(f"{blocks}.", shapes)})
