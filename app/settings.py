"""One frozen Settings, and the only reader of environment variables."""

import ipaddress
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import platformdirs

from app.errors import BadInput
from app.units import MIB, parse_bytes, parse_cards

StrategyName = Literal["stages", "replicas", "guidance", "tensor"]
STRATEGIES = ("auto", "stages", "replicas", "guidance", "tensor")
DTYPES = ("auto", "bfloat16", "float16", "float32")
PREFERENCES = ("latency", "throughput")
COMPONENTS = ("transformer", "unet", "controlnet", "text_encoder", "text_encoder_2", "vae")
VIRTUAL_GPU_BYTES = 256 * MIB

_PACKAGE = Path(__file__).parent
ASSETS = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent / "assets"


def cache_dir() -> Path:
    return platformdirs.user_cache_path("shardstudio", appauthor=False)


def log_file() -> Path:
    return platformdirs.user_log_path("shardstudio", appauthor=False) / "workers.log"


@dataclass(frozen=True)
class Hardware:
    """How to use the GPUs. The Hardware tab changes these while the app runs."""

    gpus: tuple[int, ...] | None = None  # None is all of them
    strategy: str = "auto"
    prefer: str = "latency"
    dtype: str = "auto"
    reserve: int | None = None  # bytes; None is 1 GiB on a real card and nothing on a virtual one
    cap: Mapping[int, int] = field(default_factory=dict)  # GPU -> bytes
    pin: Mapping[str, int] = field(default_factory=dict)  # component -> GPU
    fp8: bool = False
    compile: bool = False
    block_cache: float = 0.0  # first-block caching's threshold; 0 is off
    via_host: bool = False

    def __post_init__(self) -> None:
        for name, values, allowed in (
            ("strategy", [self.strategy], STRATEGIES),
            ("prefer", [self.prefer], PREFERENCES),
            ("dtype", [self.dtype], DTYPES),
            ("pin", self.pin, COMPONENTS),
        ):
            for value in values:
                if value not in allowed:
                    raise BadInput(f"{name} '{value}' is unknown. Use {', '.join(allowed)}.")
        if self.gpus is not None and not self.gpus:
            raise BadInput("gpus is empty. Select at least one GPU.")
        if not 0 <= self.block_cache <= 1:
            raise BadInput(f"block-cache is {self.block_cache}. Use 0 (off) to 1; try 0.1.")


@dataclass(frozen=True)
class Limits:
    max_upload: int = 100 * MIB  # bytes
    max_pixels: int = 2048 * 2048  # that the model works on
    max_steps: int = 150
    max_count: int = 64  # pictures in one job
    max_prompt: int = 4000  # characters
    max_queue: int = 100  # jobs
    max_visitor_queue: int = 20


@dataclass(frozen=True)
class Settings:
    hardware: Hardware = field(default_factory=Hardware)
    limits: Limits = field(default_factory=Limits)
    virtual_gpus: tuple[int, ...] = ()  # capacities in bytes
    demo: bool = False
    models_dir: Path | None = None
    depth_model: str = "depth-anything-small"
    data_dir: Path = Path("outputs")
    no_metadata: bool = False
    hang_seconds: float = 600.0
    host: str = "127.0.0.1"
    port: int = 7860
    share: bool = False
    auth: tuple[str, str] | None = field(default=None, repr=False)
    public: bool = False
    owner_key: str | None = field(default=None, repr=False)
    offer: tuple[str, ...] = ()
    on_space: bool = False
    on_zero_gpu: bool = False
    visible_gpus: str | None = None  # CUDA_VISIBLE_DEVICES
    given: frozenset[str] = frozenset()  # the settings that the user chose

    @property
    def shared(self) -> bool:
        """Whether people other than the owner can reach the page."""
        return self.share or self.public or self.on_space or not is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _switch(text: str) -> bool:
    return {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}[
        text.lower()
    ]


def _items(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _pairs(key: Callable[[str], Any], value: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: {key(k): value(v) for k, v in (item.split("=") for item in _items(text))}


def _between(low: float, high: float, kind: type = int) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise ValueError
        return kind(text)

    return parse


def _auth(text: str) -> tuple[str, str]:
    user, _, password = text.partition(":")
    if not (user and password):
        raise BadInput("it needs the form USER:PASSWORD.")  # the text itself may be a password
    return user, password


@dataclass(frozen=True)
class Option:
    """A setting, as ``--some-name`` and as ``SHARD_SOME_NAME``."""

    parse: Callable[[str], Any]
    form: str | None  # None for a switch
    help: str
    serve_only: bool = False


def _limit(help: str) -> Option:
    return Option(_between(1, 10**9), "N", help)


OPTIONS = {
    "gpus": Option(lambda t: tuple(dict.fromkeys(map(int, _items(t)))), "0,2", "GPUs to use"),
    "virtual_gpus": Option(
        lambda text: parse_cards(text, VIRTUAL_GPU_BYTES), "N[xSIZE]", "run on virtual GPUs"
    ),
    "demo": Option(_switch, None, "use the small demo models"),
    "strategy": Option(str, "|".join(STRATEGIES), "how the GPUs share the work"),
    "prefer": Option(str, "|".join(PREFERENCES), "one picture soonest, or most pictures"),
    "dtype": Option(str, "|".join(DTYPES), "precision"),
    "reserve": Option(parse_bytes, "SIZE", "memory left unplanned on each GPU (1GiB)"),
    "cap": Option(_pairs(int, parse_bytes), "GPU=SIZE,...", "most memory to use on a GPU"),
    "pin": Option(_pairs(str, int), "COMPONENT=GPU,...", "keep a component on a GPU"),
    "fp8": Option(_switch, None, "store denoiser weights in fp8; changes the picture"),
    "compile": Option(_switch, None, "torch.compile the repeated blocks"),
    "block_cache": Option(float, "THRESHOLD", "first-block caching; changes the picture"),
    "via_host": Option(_switch, None, "send GPU-to-GPU copies through host memory"),
    "models_dir": Option(lambda t: Path(t).expanduser(), "DIR", "your checkpoints and LoRAs"),
    "depth_model": Option(str, "X", "the model that makes depth maps"),
    "no_metadata": Option(_switch, None, "write PNGs without their settings"),
    "hang_seconds": Option(_between(1, 10**6, float), "S", "end a worker that is silent so long"),
    "max_pixels": _limit("most pixels that a model works on"),
    "max_steps": _limit("most steps"),
    "max_count": _limit("most pictures in a job"),
    "max_prompt": _limit("most characters in a prompt"),
    "max_upload": Option(parse_bytes, "SIZE", "largest upload", serve_only=True),
    "max_queue": Option(_between(1, 10**4), "N", "most jobs waiting", serve_only=True),
    "max_visitor_queue": Option(_between(1, 10**4), "N", "the same, a visitor", serve_only=True),
    "data_dir": Option(lambda t: Path(t).expanduser(), "DIR", "History's folder", serve_only=True),
    "host": Option(str, "HOST", "address to listen on", serve_only=True),
    "port": Option(_between(1, 65535), "PORT", "port to listen on", serve_only=True),
    "share": Option(_switch, None, "open a Gradio share link", serve_only=True),
    "auth": Option(_auth, "USER:PASSWORD", "require a login", serve_only=True),
    "public": Option(_switch, None, "let visitors in without a login", serve_only=True),
    "owner_key": Option(str, "SECRET", "makes its holder the owner", serve_only=True),
    "offer": Option(_items, "X,...", "the models that visitors may choose", serve_only=True),
}


def load(flags: Mapping[str, Any], environment: Mapping[str, str] = os.environ) -> Settings:
    """Flags win over the environment. Both are given as the text that the user typed."""
    values: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        variable, flag = f"SHARD_{name.upper()}", flags.get(name)
        text = environment.get(variable) or None if flag is None else flag
        if text is None:
            continue
        source = variable if flag is None else f"--{name.replace('_', '-')}"
        try:
            values[name] = option.parse(text)
        except BadInput as error:
            raise BadInput(f"{source}: {error}") from None
        except (ValueError, KeyError):
            form = option.form or "1 or 0"
            raise BadInput(f"{source}: '{text}' is not valid. Expected {form}.") from None
    given = frozenset(values)
    values["visible_gpus"] = environment.get("CUDA_VISIBLE_DEVICES")
    if environment.get("SPACE_ID"):
        zero = environment.get("SPACES_ZERO_GPU", "").lower() in ("1", "true")
        zero |= environment.get("ACCELERATOR", "").startswith("zero")
        values = {"host": "0.0.0.0", "on_space": True, "on_zero_gpu": zero} | values
    if values.get("models_dir") and not values["models_dir"].is_dir():
        raise BadInput(f"--models-dir: {values['models_dir']} is not a folder.")

    def take(group: Any) -> Any:
        return group(**{f.name: values.pop(f.name) for f in fields(group) if f.name in values})

    return Settings(hardware=take(Hardware), limits=take(Limits), given=given, **values)
