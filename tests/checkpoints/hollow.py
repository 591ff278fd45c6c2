"""Full-size single files that hold no data: their names and shapes come from the real classes."""

import ctypes
import functools
import json
import math
import os
import sys

import torch

from shardstudio.checkpoints import Part, catalog
from shardstudio.families import NETWORK_CLASSES
from shardstudio.runtime.weights import files, loading

_BYTES = {"F32": 4, "F16": 2, "F8_E4M3": 1, "U8": 1, "I8": 1}
_SET_SPARSE = 0x900C4


def write(path, shapes, dtype=lambda key: "F16", **metadata):
    header, end = {"__metadata__": metadata}, 0
    for key, shape in shapes.items():
        start, end = end, end + _BYTES[dtype(key)] * math.prod(shape)
        header[key] = {"dtype": dtype(key), "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        add_hole(file, end)
    return path


def add_hole(file, size_bytes):
    """Zeros that take no room on the disk. On Windows, truncate() would write them all."""
    if sys.platform == "win32":
        import msvcrt

        handle, written = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_uint32()
        arguments = handle, _SET_SPARSE, None, 0, None, 0, ctypes.byref(written), None
        assert ctypes.windll.kernel32.DeviceIoControl(*arguments), "this disk has no sparse files"
    if size_bytes:
        file.seek(size_bytes - 1, os.SEEK_CUR)
        file.write(b"\0")


@functools.cache
def built(architecture, **changes):
    config = catalog.architectures()[architecture] | changes
    return loading.build(Part(config["_class_name"], config))


def original(architecture, prefix="", naming=1, **changes):
    """By the app's own names, which a test holds against diffusers' converters."""
    model = built(architecture, **changes)
    layout, shapes = files.layout_of(model), {}
    names = NETWORK_CLASSES[type(model).__name__].origins(layout)
    for key, shape in layout.items():
        path, _, attribute = key.rpartition(".")
        origin = names[path][min(naming, len(names[path]) - 1)]
        is_bare = origin.name in ("positional_embedding", "text_projection")
        joint = "_" if origin.name.endswith("in_proj") else "."
        name = origin.name if is_bare else (origin.name + joint + attribute).lstrip(".")
        shapes[prefix + name] = (origin.total_rows, *shape[1:])
    return shapes


def sdxl():
    return (
        original("sdxl-inpaint", "model.diffusion_model.")
        | original("sdxl-vae-fp16-fix", "first_stage_model.")
        | original("clip-l", "conditioner.embedders.0.transformer.")
        | original("clip-g", "conditioner.embedders.1.model.")
    )


def on_meta(shapes):
    return {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
