"""What the app knows about a family of models without torch. docs/architecture.md has the rest."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

from shardstudio.errors import ModelError
from shardstudio.models.network import NetworkClass
from shardstudio.models.shapes import Config, Shapes
from shardstudio.models.vae import scale_of

Configs = Mapping[str, Config]  # by component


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
    configs: Configs = MappingProxyType({})  # the settings that it changes, by component


class LoraRules(NamedTuple):
    """Each is a pattern, and the default matches nothing."""

    # Layers that no other family has, among lines of a layer's name and its shape.
    sure_mark: str
    # Of paths. An inpainting model's first layer takes more channels, after the plain model's.
    first_layer: str = "(?!)"
    modulation: str = "(?!)"  # the layers that may stay in host memory
    divided: str = "(?!)"  # those that the tensor strategy divides
    divided_by_input: str = "(?!)"  # among those


class Family(ABC):
    """Models that share their components' classes, and so can share a loaded pipeline."""

    name: str  # of its folder
    title: str
    full_title: str  # that tells it from the other families
    # Its kinds of model, each with the words for it. A pipeline lists the kinds that it takes.
    kinds: Mapping[str, str]
    also_serves_as: Mapping[str, str] = MappingProxyType({})  # kind -> kind

    networks: Mapping[str, tuple[NetworkClass, ...]]  # component -> the classes that it may have
    controlnets: tuple[NetworkClass, ...] = ()
    denoiser: str
    text_encoders: tuple[str, ...]
    tokenizers: tuple[str, ...]  # the last one reads the most of a prompt
    # The keys of model_index.json that its diffusers pipelines take.
    pipeline_options: tuple[str, ...] = ()
    terms: str = ""  # what its licence asks of every user, if that may come as a surprise
    preloaded: tuple[str, ...] = ()  # slow imports, which forked workers then share

    half_precision: str  # that its weights were published in
    overflows_float16 = False  # so cards without bfloat16 run it in float32
    latent_channels: int  # of its published VAE
    text_widths: tuple[int, ...] = ()  # of its published encoders, if their class has several
    usual_size_multiple: int  # of its published models
    batches_guidance = False  # classifier-free guidance is one call with a batch of two
    embeds_guidance = False  # the model takes it as an input, in place of a second pass
    pads_prompts = True  # to ``text_tokens``. Otherwise a step's cost follows the prompt's length.
    has_block_cache = False
    has_early_residuals = False  # its ControlNet can run beside its denoiser's first blocks
    # For the sequence strategy, by list of blocks: of a block's time outside attention, the part
    # between its first values and its attention. Empty if its tokens cannot be split.
    exchange_overlap: Mapping[str, float] = MappingProxyType({})
    control_modes: tuple[str, ...] = ()  # the kinds of map of its Union ControlNets, by number
    # For a single file that has all of its networks. Without these, its base is asked.
    open_tokenizers: Mapping[str, OpenTokenizer] = MappingProxyType({})
    # By component: the names of files that have its shapes, but belong to another family.
    lookalikes: Mapping[str, str] = MappingProxyType({})
    lora_rules: LoraRules

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    @property
    def folder(self) -> Traversable:
        return files(f"shardstudio.families.{self.name}")

    def module(self, name: str) -> ModuleType:
        """Its ``pipelines`` or its ``runtime``. Only the second imports torch."""
        return importlib.import_module(f"shardstudio.families.{self.name}.{name}")

    @property
    def classes(self) -> dict[str, tuple[NetworkClass, ...]]:
        """By component, with its ControlNets."""
        return {"controlnet": self.controlnets, **self.networks}

    def takes(self, component: str, class_name: str | None) -> bool:
        return any(own.name == class_name for own in self.classes.get(component, ()))

    @abstractmethod
    def kind_of_folder(self, name: str, pipeline_class: str | None, denoiser: Config) -> str: ...

    def options_of_folder(self, name: str, index: Config, configs: Configs) -> Config:
        """For its pipelines' constructors. ``is_distilled`` also picks the recommended settings."""
        return {key: index[key] for key in self.pipeline_options if key in index}

    @abstractmethod
    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        """What a single file may be, the likeliest first. Empty if it is not of this family."""

    def kind_by_name(self, name: str) -> str | None:
        """For a model that another tool's picture names, in lower case."""
        return None

    @abstractmethod
    def default_base(self, shapes: Shapes) -> str:
        """The catalog model that supplies what a single file lacks."""

    @abstractmethod
    def lora_fits(self, updates: Shapes) -> bool:
        """Whether a LoRA may be for this family, from the shapes that it updates in a denoiser.

        Their names have underscores for dots. It only sorts the lists, as a job checks each layer.
        """

    def lora_fault(self, updates: Shapes) -> str | None:
        """Why a LoRA for this family cannot be used. It follows the LoRA's name."""
        return None

    def lora_doubt(self, layers: Shapes) -> str | None:
        """Why a LoRA that updates these layers, by their paths, may be for another family."""
        return None

    @abstractmethod
    def part_fault(self, component: str, configs: Configs) -> str | None:
        """Why a text encoder or a VAE does not suit the denoiser, if it does not."""

    def check(self, configs: Configs) -> None:
        """Raise ModelError for parts that load well but cannot work together."""
        for component in ("vae", *self.text_encoders):
            if fault := self.part_fault(component, configs):
                raise ModelError(fault)

    @abstractmethod
    def scheduler(self, configs: Configs) -> tuple[str, Config]:
        """The class and configuration for a model that brings none."""

    def scheduler_in_file(self, shapes: Shapes, metadata: Mapping[str, str]) -> Config:
        """The settings that a single file asks of its scheduler."""
        return {}

    def variants_of_file(self, shapes: Shapes) -> tuple[Variant, ...]:
        """Those that have these shapes, the usual one last. Empty if the shapes tell all."""
        return ()

    def controlnet_template(self, denoiser: Config) -> Config:
        """The settings of a ControlNet in a single file that no shape tells."""
        return {}

    def mode_count(self, controlnet: Config) -> int | None:
        """None unless it must be told which kind of map it gets."""
        return None

    def vae_scale(self, configs: Configs) -> int:
        return scale_of(configs["vae"])

    @abstractmethod
    def size_multiple(self, configs: Configs) -> int: ...

    @abstractmethod
    def text_tokens(self, configs: Configs) -> int:
        """The most that it reads of a prompt."""

    def key_share(self, configs: Configs) -> float:
        """The width of its attention's keys, over that of its tokens."""
        return 1.0

    def cached_width(self, configs: Configs) -> int:
        """The values that a block keeps for each token of the prompt and the references.

        If there are any, only its first step runs those tokens.
        """
        return 0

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


def controlnets(components: Mapping[str, Any]) -> list[str]:
    """They are "controlnet" and "controlnet_2"."""
    return [name for name in components if name.startswith("controlnet")]
