"""What the app knows about a family of models without torch. Its other half is in the worker."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

Config = Mapping[str, Any]
Configs = Mapping[str, Config]  # by component
Shapes = Mapping[str, tuple[int, ...]]  # of a file's tensors, by name

VAES = ("AutoencoderKL", "AutoencoderTiny")
DENOISER_PREFIX = "model.diffusion_model."  # in a single file; some leave it out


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
    loads_part_of_a_wrong_lora = False  # diffusers does, so the worker checks each layer first
    text_encoders_without_loras: tuple[str, ...] = ()  # diffusers drops that part of a file

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    @abstractmethod
    def kind_of_folder(self, pipeline_class: str | None, denoiser: Config) -> str: ...

    @abstractmethod
    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        """What a single file may be, the likeliest first. Empty if it is not of this family."""

    @abstractmethod
    def default_base(self, shapes: Shapes) -> str:
        """The catalog model that supplies what a single file lacks."""

    @abstractmethod
    def networks_in_file(self, shapes: Shapes) -> Configs:
        """The networks that a single file holds, each with how it differs from the base's."""

    @abstractmethod
    def check(self, configs: Configs) -> None:
        """Raise ModelError for parts that load well but cannot work together."""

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


def denoiser_shapes(shapes: Shapes) -> Shapes:
    return {key.removeprefix(DENOISER_PREFIX): shape for key, shape in shapes.items()}


def block_count(shapes: Shapes, blocks: str) -> int:
    return len({key.split(".")[1] for key in shapes if key.startswith(f"{blocks}.")})
