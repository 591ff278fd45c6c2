"""Whatever a model's file holds, it gives a result or one of our own errors."""

import contextlib
import functools
import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardstudio.checkpoints import Selection, describe
from shardstudio.checkpoints.files.kinds import identify_file
from shardstudio.checkpoints.loras.matching import Layers
from shardstudio.checkpoints.loras.sizes import lora_sizes
from shardstudio.engine.fleet.profiles import Layouts
from shardstudio.errors import StudioError
from shardstudio.runtime.loras.file import LoraFile
from tests.checkpoints import hollow, originals

quick = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 16, 64]), max_size=4).map(tuple)
DTYPES = st.sampled_from(["F32", "F16", "F8_E4M3", "U8", "I8"])
SMALL = {
    "flux-dev": {"num_layers": 1, "num_single_layers": 1},
    "klein-4b": {"num_layers": 1, "num_single_layers": 1},
    "controlnet-xlabs": {"num_layers": 1},
    "t5-xxl": {"num_layers": 1},
    "clip-l": {"num_hidden_layers": 1},
    "clip-g": {"num_hidden_layers": 1},
    "flux2-vae": {"layers_per_block": 1},
}
COMPANIONS = st.sampled_from(
    [
        *("weight_scale", "scale_weight", "weight_scale_2", "comfy_quant", "weight.absmax"),
        *("weight.quant_state.bitsandbytes__nf4", "input_scale"),
    ]
)


@functools.cache
def original(architecture, naming):
    return hollow.original(architecture, naming=naming, **SMALL[architecture])


def read(file):
    with contextlib.suppress(StudioError):
        kind, *_ = identify_file(file).kinds or ["unknown"]
        if kind in ("vae", "text_encoder", "text_encoder_2"):
            describe(Selection("flux-dev", **{kind: str(file)}))
        else:
            describe(
                Selection("flux-dev", (str(file),))
                if kind == "controlnet"
                else Selection(str(file))
            )


@quick
@given(st.sampled_from(list(SMALL)), st.integers(0, 1), st.data())
def test_any_names_shapes_and_dtypes(tmp_path, architecture, naming, data):
    shapes, dtypes = dict(original(architecture, naming)), {}
    for key in data.draw(st.lists(st.sampled_from(list(shapes)), max_size=12, unique=True)):
        dtypes[key] = data.draw(DTYPES)
        shapes[key] = data.draw(st.none() | SHAPES | st.just(shapes[key]))
        for name in data.draw(st.lists(COMPANIONS, max_size=2)):
            shapes[f"{key.rpartition('.')[0]}.{name}"] = data.draw(SHAPES)
    shapes = {key: shape for key, shape in shapes.items() if shape is not None}
    read(hollow.write(tmp_path / "x.sft", shapes, lambda key: dtypes.get(key, "F16")))


@pytest.mark.parametrize("form", ["gguf", "scaled", "nf4, nested", "nvfp4"])
@quick
@given(st.data())
def test_any_damage_to_a_files_bytes(tmp_path, form, data):
    tensors = {"double_blocks.0.img_attn.proj.weight": torch.linspace(-1, 1, 128).view(2, 64)}
    if form == "gguf":
        originals.write_gguf(tensors, file := tmp_path / "x.gguf", ["Q8_0"])
    else:
        file = originals.save(originals.quantised(tensors, form)[0], tmp_path / "x.safetensors")
    content = bytearray(file.read_bytes())
    places, values = st.integers(0, len(content) - 1), st.sampled_from(b"\0\1\x09\xff019[{")
    for place, value in data.draw(st.dictionaries(places, values, max_size=3)).items():
        content[place] = value
    file.write_bytes(content[: data.draw(st.none() | places)])
    read(file)


LAYERS = st.sampled_from(
    [
        *("lora_unet_double_blocks_0_img_attn_qkv", "transformer.x_embedder", "_orig_mod.", "a"),
        *("transformer.transformer_blocks.0.attn.norm_q", "lora_te1_text_model_final_layer_norm"),
        *("transformer.transformer_blocks.0.attn.to_q", "double_blocks." + "9" * 5000),
    ]
)
METHODS = st.sampled_from(
    [
        ("lora_down.weight", "lora_up.weight", "alpha", "lora_mid.weight", "dora_scale"),
        ("lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_magnitude_vector"),
        ("lokr_w1", "lokr_w2", "alpha", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
        ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "alpha", "hada_t1"),
        ("diff", "diff_b", "alpha"),
    ]
)
LORA_SHAPES = SHAPES | st.sampled_from([(), (2, 3072), (3072, 2), (9216, 2), (3072,), (128,)])
NOTES = st.dictionaries(
    st.sampled_from(["lora_adapter_metadata", "ss_network_args", "ss_network_alpha"]),
    st.text(max_size=3)
    | st.dictionaries(
        st.sampled_from(["lora_alpha", "alpha_pattern", "r", "rs_lora", "split_qkv"]),
        st.sampled_from([None, 0, "True", [1], {"[": 1}, {"to_q": "x"}, 1e400]),
    ).map(json.dumps),
)


@pytest.fixture(scope="module")
def layers():
    stack = describe(Selection("flux-dev"))
    return Layers(stack, Layouts(virtual=True).of(stack, stack.networks))


@quick
@given(st.dictionaries(LAYERS, METHODS, min_size=1, max_size=2), NOTES, st.data())
def test_any_lora(tmp_path, layers, methods, notes, data):
    shapes = {
        f"{layer}.{end}": data.draw(LORA_SHAPES)
        for layer, ends in methods.items()
        for end in ends[: data.draw(st.integers(1, 6))]
    }
    file = hollow.write(tmp_path / "x.sft", shapes, **notes)
    with contextlib.suppress(StudioError):
        identify_file(file)
    with contextlib.suppress(StudioError):
        assert all(size.total > 0 for size in lora_sizes([layers.match("x", shapes)]).values())
    with contextlib.suppress(StudioError):
        LoraFile(file)
