"""Known checkpoints and their recommended settings."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardstudio.settings import ASSETS

_FLUX_LICENCE = "FLUX.1 [dev] Non-Commercial License"
_FLUX_PARTS = {"text_encoder": "clip-l", "text_encoder_2": "t5-xxl", "vae": "flux-vae"}
_SDXL_PARTS = {"unet": "sdxl-inpaint", "text_encoder": "clip-l", "text_encoder_2": "clip-g"}


class HubFile(NamedTuple):
    repo: str
    file: str
    size_bytes: int
    form: str | None = None  # of a GGUF file's matrices


# Repositories that need no token.
_FLUX_FILES = {
    "text_encoder": HubFile("comfyanonymous/flux_text_encoders", "clip_l.safetensors", 246_000_000),
    "text_encoder_2": HubFile(
        "city96/t5-v1_1-xxl-encoder-gguf", "t5-v1_1-xxl-encoder-Q8_0.gguf", 5_062_000_000, "Q8_0"
    ),
    "vae": HubFile(
        "Comfy-Org/Lumina_Image_2.0_Repackaged", "split_files/vae/ae.safetensors", 335_000_000
    ),
}


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str  # one of a family's kinds, or controlnet, vae, depth or select
    title: str
    repo: str  # a Hub id, or the folder of a demo model
    licence: str
    # Component -> key in architectures.json, for planning without the Hub.
    architecture: Mapping[str, str] = field(default_factory=dict)
    # By component, for a model that is made of single files.
    files: Mapping[str, HubFile] = field(default_factory=dict)
    gated: bool = False
    parameter_bytes: int = 2  # in its files
    # By component: those in its files that are never loaded, but are downloaded.
    unloaded_parameters: Mapping[str, int] = field(default_factory=dict)
    demo: bool = False
    steps: int | None = None
    guidance: float | None = None
    strength: float | None = None  # for inpainting
    vae: str | None = None  # replaces the checkpoint's own
    # Control map -> (scale, end). The first also stands for the maps that are not listed.
    controls: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    modes: tuple[str, ...] = ()

    @property
    def usual_map(self) -> str:
        return next(iter(self.controls))

    def control(self, preprocess: str) -> tuple[float, float]:
        return self.controls.get(preprocess) or self.controls[self.usual_map]


def _controlnet(name: str, title: str, repo: str, layout: str, steps: int, **more: Any) -> Entry:
    architecture = {"controlnet": layout}
    return Entry(name, "controlnet", title, repo, _FLUX_LICENCE, architecture, steps=steps, **more)


def _klein(size: str, licence: str, **more: Any) -> Entry:
    name = f"klein-{size.lower()}"
    architecture = {"transformer": name, "text_encoder": f"{name}-qwen3", "vae": "flux2-vae"}
    title, repo = f"FLUX.2 klein {size}", f"black-forest-labs/FLUX.2-klein-{size}"
    return Entry(name, "flux2", title, repo, licence, architecture, steps=4, guidance=1.0, **more)


def _gguf_flux(bits: int, release: str, form: str, size_bytes: int) -> Entry:
    own = HubFile("city96/FLUX.1-dev-gguf", f"flux1-dev-{release}.gguf", size_bytes, form)
    return Entry(
        f"flux-dev-q{bits}",
        "flux",
        f"FLUX.1-dev, GGUF {release}",
        own.repo,
        _FLUX_LICENCE,
        {"transformer": "flux-dev", **_FLUX_PARTS},
        {"transformer": own, **_FLUX_FILES},
        steps=28,
        guidance=3.5,
        strength=0.85,
    )


def _demo(name: str, kind: str, title: str, **more: Any) -> Entry:
    folder = str(ASSETS / "demo" / name)
    return Entry(f"demo-{name}", kind, title, folder, "Apache-2.0", demo=True, **more)


_ENTRIES = (
    Entry(
        "flux-dev",
        "flux",
        "FLUX.1-dev",
        "black-forest-labs/FLUX.1-dev",
        _FLUX_LICENCE,
        {"transformer": "flux-dev", **_FLUX_PARTS},
        gated=True,
        steps=28,
        guidance=3.5,
        strength=0.85,
    ),
    Entry(
        "flux-schnell",
        "flux",
        "FLUX.1-schnell",
        "black-forest-labs/FLUX.1-schnell",
        "Apache-2.0",
        {"transformer": "flux-schnell", **_FLUX_PARTS},
        gated=True,
        steps=4,
        guidance=0.0,
        strength=0.85,
    ),
    _gguf_flux(8, "Q8_0", "Q8_0", 12_708_000_000),
    _gguf_flux(4, "Q4_K_S", "Q4_K", 6_806_000_000),
    Entry(
        "flux-fill",
        "flux-fill",
        "FLUX.1 Fill",
        "black-forest-labs/FLUX.1-Fill-dev",
        _FLUX_LICENCE,
        {"transformer": "flux-fill", **_FLUX_PARTS},
        gated=True,
        steps=50,
        guidance=30.0,
        strength=1.0,
    ),
    Entry(
        "flux-kontext",
        "flux-kontext",
        "FLUX.1 Kontext",
        "black-forest-labs/FLUX.1-Kontext-dev",
        _FLUX_LICENCE,
        {"transformer": "flux-dev", **_FLUX_PARTS},
        gated=True,
        steps=28,
        guidance=2.5,
    ),
    _klein("4B", "Apache-2.0", unloaded_parameters={"text_encoder": 807_446_528}),
    _klein(
        "9B",
        "FLUX Non-Commercial License",
        gated=True,
        unloaded_parameters={"text_encoder": 2_165_901_312},
    ),
    _controlnet(
        "union-pro-2",
        "Union-Pro-2.0",
        "Shakker-Labs/FLUX.1-dev-ControlNet-Union-Pro-2.0",
        "controlnet-6",
        unloaded_parameters={"controlnet": 349_271_552},  # its sixth block
        steps=28,
        controls={
            "canny": (0.7, 0.8),
            "soft-edge": (0.7, 0.8),
            "line-art": (0.7, 0.8),  # its soft edges were trained with such lines in them
            "depth": (0.8, 0.8),
            "gray": (0.9, 0.8),
        },
    ),
    _controlnet(
        "union-pro",
        "Union-Pro",
        "Shakker-Labs/FLUX.1-dev-ControlNet-Union-Pro",
        "controlnet-union",
        steps=24,
        controls={"canny": (0.5, 1.0)},
        modes=("canny", "tile", "depth", "blur", "pose", "gray", "low quality"),
    ),
    _controlnet(
        "instantx-canny",
        "InstantX canny",
        "InstantX/FLUX.1-dev-Controlnet-Canny",
        "controlnet-5",
        steps=28,
        controls={"canny": (0.6, 1.0)},
    ),
    _controlnet(
        "xlabs-canny",
        "XLabs canny",
        "XLabs-AI/flux-controlnet-canny-diffusers",
        "controlnet-xlabs",
        parameter_bytes=4,
        steps=25,
        controls={"canny": (0.7, 1.0)},
    ),
    _controlnet(
        "jasper-depth",
        "Jasper depth",
        "jasperai/Flux.1-dev-Controlnet-Depth",
        "controlnet-5",
        steps=28,
        controls={"depth": (0.6, 1.0)},
    ),
    Entry(
        "sdxl-inpaint",
        "sdxl",
        "SDXL inpainting 0.1",
        "diffusers/stable-diffusion-xl-1.0-inpainting-0.1",
        "OpenRAIL++-M",
        {**_SDXL_PARTS, "vae": "sdxl-vae-fp16-fix"},
        steps=20,
        guidance=8.0,
        strength=0.99,
    ),
    Entry(
        "realvisxl-inpaint",
        "sdxl",
        "RealVisXL 4.0 inpainting",
        "OzzyGT/RealVisXL_V4.0_inpainting",
        "OpenRAIL++",
        {**_SDXL_PARTS, "vae": "sdxl-vae-fp16-fix"},
        steps=30,
        guidance=10.0,
        strength=0.8,
        vae="sdxl-vae-fp16-fix",
    ),
    *(
        Entry(name, "vae", title, f"madebyollin/{name}", "MIT", {"vae": name}, parameter_bytes=4)
        for name, title in (
            ("sdxl-vae-fp16-fix", "SDXL VAE, fp16 fix"),
            ("taef1", "Tiny VAE for Flux"),
            ("taesdxl", "Tiny VAE for SDXL"),
        )
    ),
    Entry(
        "depth-anything-small",
        "depth",
        "Depth Anything V2 Small",
        "depth-anything/Depth-Anything-V2-Small-hf",
        "Apache-2.0",
    ),
    Entry("sam-base", "select", "Segment Anything, ViT-B", "facebook/sam-vit-base", "Apache-2.0"),
    _demo("flux", "flux", "Demo Flux", steps=8, guidance=3.5, strength=1.0),
    _demo("controlnet", "controlnet", "Demo ControlNet", controls={"canny": (0.8, 1.0)}),
    _demo("inpaint", "sdxl", "Demo inpainting", steps=8, guidance=1.5, strength=1.0),
    _demo("edit", "flux-kontext", "Demo editor", steps=8, guidance=2.5),
)
CATALOG = {entry.name: entry for entry in _ENTRIES}


def find(reference: str) -> Entry | None:
    """By name or by Hub id."""
    return next((e for e in _ENTRIES if reference in (e.name, e.repo)), None)


def default(*kinds: str, demo: bool = False) -> Entry:
    """The first entry of the first kind that has one. A real model stands in for a missing demo."""
    entries = [entry for kind in kinds for entry in _ENTRIES if entry.kind == kind]
    return next((entry for entry in entries if entry.demo == demo), entries[0])


def recommended(reference: str, kind: str) -> Entry:
    """The entry whose settings suit this model: its own, or else its kind's default."""
    entry = find(reference)
    return entry if entry and entry.kind == kind else default(kind)


@functools.cache
def architectures() -> dict[str, dict[str, Any]]:
    """Constructor arguments of the catalog's models, each with its ``_class_name``."""
    return json.loads((ASSETS / "architectures.json").read_text(encoding="utf-8"))
