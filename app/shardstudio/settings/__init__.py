"""Each setting, declared once, and where the app keeps its own files.

Making a Settings reads no variable and no file. ``sources`` does that.
"""

import ipaddress
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidateAs
from pydantic.dataclasses import dataclass

from shardstudio.errors import BadInput
from shardstudio.requests.options import Option, Options, Shown
from shardstudio.requests.rendering import MAP_KINDS
from shardstudio.settings import forms
from shardstudio.settings.forms import REPEATS, SERVE_ONLY
from shardstudio.units import GIB, MAX_BYTES, MIB

# What the Hardware tab calls its settings. Messages use the same words.
LABELS = {
    "gpus": "GPUs",
    "strategy": "Strategy",
    "prefer": "Aim of auto",
    "dtype": "Precision",
    "cap": "Memory caps",
    "pin": "Pins",
    "int8": "Arithmetic: Fast",
    "fp8": "Store in fp8",
    "compile": "Compile the blocks",
    "via_host": "Copy through host memory",
    "block_cache": "First-block caching",
}
COMPONENT_LABELS = {
    "transformer": "Transformer",
    "unet": "UNet",
    "controlnet": "ControlNet",
    "controlnet_2": "ControlNet 2",
    "text_encoder": "Text encoder",
    "text_encoder_2": "Text encoder 2",
    "vae": "VAE",
}
StrategyName = Literal["stages", "replicas", "guidance", "tensor", "sequence"]
COMPONENTS = ("transformer", "unet", "controlnet", "text_encoder", "text_encoder_2", "vae")
_PACKAGE = Path(__file__).parents[1]
ASSETS = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parents[1] / "assets"


def setting_text(name: str) -> str:
    """For a message that both the page and the command line show."""
    return f'"{LABELS[name]}" (--{name.replace("_", "-")})'


def _some_gpus(gpus: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if gpus == ():
        raise BadInput(f"No GPU is chosen in {setting_text('gpus')}. Choose at least one.")
    return gpus


def _known_component(name: str) -> str:
    if name not in COMPONENTS:
        raise BadInput(f"pin '{name}' is unknown. Use {', '.join(COMPONENTS)}.")
    return name


_Bytes = Annotated[int, Field(ge=0, le=MAX_BYTES)]
_Limit = Annotated[int, Field(ge=1, le=10**9)]
_QueueLimit = Annotated[int, Field(ge=1, le=10**4), SERVE_ONLY]
_SizeLimit = Annotated[_Bytes, forms.SIZE, SERVE_ONLY]
_Model = Annotated[str, Shown(metavar="X")]
_Strategy = Annotated[str, ValidateAs(Literal["auto", StrategyName], str)]
_Aim = Annotated[str, ValidateAs(Literal["latency", "throughput"], str)]
_Dtype = Annotated[str, ValidateAs(Literal["auto", "bfloat16", "float16", "float32"], str)]
_CONFIG = ConfigDict(extra="forbid", hide_input_in_errors=True)


class _Group(Options):
    @classmethod
    def settings(cls) -> dict[str, Option]:
        """Its other fields are groups, or are found out."""
        return {name: option for name, option in cls.options().items() if option.description}

    @classmethod
    def _complaint(cls, error: Any) -> str:
        if error["loc"] and (option := cls.settings().get(error["loc"][0])):
            return forms.complaint(option, error["input"])
        return super()._complaint(error)


@dataclass(frozen=True, config=_CONFIG)
class Hardware(_Group):
    """How to use the GPUs. The Hardware tab changes these while the app runs."""

    gpus: Annotated[
        tuple[int, ...] | None,
        forms.GPUS,
        AfterValidator(_some_gpus),
        Field(description="the GPUs to use, in CUDA's numbering (default: all)"),
    ] = None
    strategy: Annotated[_Strategy, Field(description="how the GPUs share the work")] = "auto"
    prefer: Annotated[
        _Aim, Field(description="what auto aims for: one picture soonest, or most pictures")
    ] = "latency"
    dtype: Annotated[_Dtype, Field(description="the precision to compute in")] = "auto"
    reserve: Annotated[
        _Bytes | None,
        forms.SIZE,
        Field(description="memory left unplanned on each GPU (default: 1GiB on a real one)"),
    ] = None
    cap: Annotated[
        Mapping[int, _Bytes], forms.CAPS, Field(description="the most memory to use on a GPU")
    ] = field(default_factory=dict)
    pin: Annotated[
        Mapping[Annotated[str, AfterValidator(_known_component)], int],
        forms.PINS,
        Field(description="keep a component on a GPU"),
    ] = field(default_factory=dict)
    int8: Annotated[
        bool,
        Field(description="round the weights to int8 and multiply in it; faster, changes pictures"),
    ] = False
    fp8: Annotated[
        bool, Field(description="store the denoiser's weights in fp8; changes the picture")
    ] = False
    compile: Annotated[bool, Field(description="torch.compile the repeated blocks")] = False
    block_cache: Annotated[
        float,
        Shown(metavar="THRESHOLD"),
        Field(ge=0, le=1, description="first-block caching (0 is off; try 0.1); changes pictures"),
    ] = 0.0
    via_host: Annotated[bool, Field(description="send GPU-to-GPU copies through host memory")] = (
        False
    )


@dataclass(frozen=True, config=_CONFIG)
class Limits(_Group):
    max_pixels: Annotated[_Limit, Field(description="most pixels that a model works on")] = 2048**2
    max_steps: Annotated[_Limit, Field(description="most steps for a picture")] = 150
    max_count: Annotated[_Limit, Field(description="most pictures in a visitor's job")] = 64
    max_owner_count: Annotated[
        _Limit, Field(description="most pictures in a job of the owner's")
    ] = 2000
    max_prompt: Annotated[_Limit, Field(description="most characters in a prompt")] = 4000
    max_upload: Annotated[_SizeLimit, Field(description="largest upload (default: 100MiB)")] = (
        100 * MIB
    )
    max_visitor_uploads: Annotated[
        _SizeLimit, Field(description="most that one visitor's uploads may take (default: 1GiB)")
    ] = GIB
    max_visitor_results: Annotated[
        _SizeLimit, Field(description="most that one visitor's pictures may take (default: 2GiB)")
    ] = 2 * GIB
    max_shared_results: Annotated[
        _SizeLimit,
        Field(description="most that all visitors' pictures may take together (default: 10GiB)"),
    ] = 10 * GIB
    max_queue: Annotated[_QueueLimit, Field(description="most jobs waiting in all")] = 100
    max_visitor_queue: Annotated[
        _QueueLimit, Field(description="most jobs waiting for one visitor")
    ] = 20


@dataclass(frozen=True, config=_CONFIG)
class Settings(_Group):
    hardware: Hardware = field(default_factory=Hardware)
    limits: Limits = field(default_factory=Limits)
    config: Annotated[
        Path | None,
        Field(description="a TOML file of settings (default: config.toml in your config folder)"),
    ] = None
    virtual_gpus: Annotated[
        tuple[int, ...],  # capacities in bytes
        forms.CARDS,
        Field(description="run on the CPU, as so many virtual GPUs"),
    ] = ()
    demo: Annotated[bool, Field(description="use the small demo models")] = False
    models_dir: Annotated[
        tuple[Path, ...],
        BeforeValidator(forms.folders),
        forms.FOLDERS,
        REPEATS,
        Field(description="a folder of your checkpoints and LoRAs; give it again for another"),
    ] = ()
    depth_model: Annotated[_Model, Field(description="the model that makes depth maps")] = (
        "depth-anything-small"
    )
    person_model: Annotated[
        _Model, Field(description="the model that finds the people for a pose map")
    ] = "detr-resnet-50"
    pose_model: Annotated[_Model, Field(description="the model that finds their joints")] = (
        "vitpose-base"
    )
    select_model: Annotated[
        _Model, Field(description="the model that selects an object by a click")
    ] = "sam-base"
    no_metadata: Annotated[bool, Field(description="write pictures without their settings")] = False
    hang_seconds: Annotated[
        float,
        Shown(metavar="S"),
        Field(ge=1, le=10**6, description="end a worker that makes no progress for so long"),
    ] = 600.0
    data_dir: Annotated[
        Path,
        Shown(metavar="DIR"),
        SERVE_ONLY,
        Field(description="the folder of History and the queue"),
    ] = Path("outputs")
    host: Annotated[
        str, Shown(metavar="HOST"), SERVE_ONLY, Field(description="the address to listen on")
    ] = "127.0.0.1"
    port: Annotated[
        int,
        Shown(metavar="PORT"),
        SERVE_ONLY,
        Field(ge=1, le=65535, description="the port to listen on"),
    ] = 7860
    open_browser: Annotated[bool, SERVE_ONLY, Field(description="open the page in a browser")] = (
        False
    )
    unload_after: Annotated[
        float | None,
        Shown(metavar="SECONDS"),
        SERVE_ONLY,
        Field(ge=0, le=10**9, description="unload the models when idle for so long"),
    ] = None
    share: Annotated[bool, SERVE_ONLY, Field(description="open a Gradio share link")] = False
    auth: Annotated[
        tuple[str, str] | None, forms.LOGIN, SERVE_ONLY, Field(description="require this login")
    ] = field(default=None, repr=False)
    public: Annotated[bool, SERVE_ONLY, Field(description="let visitors in without a login")] = (
        False
    )
    owner_key: Annotated[
        str | None,
        Shown(metavar="SECRET"),
        SERVE_ONLY,
        Field(description="a key that makes its holder the owner"),
    ] = field(default=None, repr=False)
    api_keys: Annotated[
        tuple[str, ...],
        forms.KEYS,
        SERVE_ONLY,
        Field(description="keys for OpenAI's API; each makes its holder one visitor"),
    ] = field(default=(), repr=False)
    offer: Annotated[
        tuple[str, ...],
        forms.NAMES,
        SERVE_ONLY,
        Field(description="the models and LoRAs that visitors may choose"),
    ] = ()

    # The rest is found out, not chosen.
    on_space: bool = False
    visible_gpus: str | None = None  # CUDA_VISIBLE_DEVICES
    given: frozenset[str] = frozenset()  # the settings that the user chose, in any of three ways
    from_file: frozenset[str] = frozenset()  # those of them that no flag or variable gave
    tab_choices: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # stored, by table
    hardware_before_tab: Hardware | None = None  # once stored choices have been laid over it

    @property
    def shared(self) -> bool:
        """Whether people other than the owner can reach the page."""
        return self.share or self.public or self.on_space or not is_loopback(self.host)

    @property
    def has_login(self) -> bool:
        """A shared page gets a made-up one, unless it is meant to be public."""
        return self.auth is not None or (self.shared and not (self.public or self.on_space))

    @property
    def map_models(self) -> dict[str, str]:
        """By kind."""
        return {kind: getattr(self, f"{kind}_model") for kind in MAP_KINDS}

    def count_limit(self, owner: bool) -> tuple[int, str]:
        """The most pictures in a job, and its flag. A lone --max-count holds for the owner too."""
        if not owner or ("max_count" in self.given and "max_owner_count" not in self.given):
            return self.limits.max_count, "--max-count"
        return self.limits.max_owner_count, "--max-owner-count"


OPTIONS = Hardware.settings() | Settings.settings() | Limits.settings()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def cache_dir() -> Path:
    return platformdirs.user_cache_path("shardstudio", appauthor=False)


def log_file() -> Path:
    return platformdirs.user_log_path("shardstudio", appauthor=False) / "workers.log"


def default_config_file() -> Path:
    return platformdirs.user_config_path("shardstudio", appauthor=False) / "config.toml"
