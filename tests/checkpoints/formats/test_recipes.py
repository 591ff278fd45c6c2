"""A layer is read as its recipe says, or the file is refused with the recipe's name."""

import json

import pytest
import torch

from shardstudio.checkpoints.formats.stored import read_stored
from shardstudio.errors import ModelError
from shardstudio.runtime.weights import files
from tests import int8
from tests.checkpoints import originals

NAME = "model.diffusion_model.blocks.0"
RANDOM = torch.Generator().manual_seed(0)
WEIGHT, INPUTS = torch.randn(24, 512, generator=RANDOM), torch.randn(1, 9, 512, generator=RANDOM)
BIAS = torch.randn(24, generator=RANDOM)


def read(folder, tensors, layers=None):
    metadata = layers and {"_quantization_metadata": json.dumps({"layers": layers})}
    kept = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    file = originals.save(kept, folder / "x.safetensors", metadata)
    return files.MappedFile(file).values(read_stored(file)[f"{NAME}.weight"])


def changed(tensors, **changes):
    return tensors | originals.under(f"{NAME}.", changes)


@pytest.mark.parametrize("group", [0, 16, 64, 256])
@pytest.mark.parametrize("by_row", [True, False])
def test_int8_unpacks_and_multiplies_as_its_definition_says(tmp_path, group, by_row):
    weight = read(tmp_path, int8.layer(NAME, WEIGHT, group, by_row))
    integers, scales = int8.encoded(WEIGHT, group, by_row)
    torch.testing.assert_close(
        weight.dequantise(torch.float32), int8.decoded(integers, scales, group)
    )
    expected = int8.product(INPUTS, integers, scales, BIAS, group)
    made, exact = weight.linear(INPUTS, BIAS), torch.nn.functional.linear(INPUTS, WEIGHT, BIAS)
    assert (made - expected).norm() < 0.05 * (made - exact).norm() < 0.001 * exact.norm()


ROTATED = {"format": "int8_tensorwise", "convrot": True}


@pytest.mark.parametrize(
    ("marker", "layers"),
    [
        (int8.marker(convrot=True), None),
        (int8.marker(params={"convrot": True, "convrot_groupsize": 256}), None),
        (None, {NAME: ROTATED}),
        (None, {"blocks.0": ROTATED}),
        (int8.marker(convrot=True, per_row=True), {"blocks.0": ROTATED}),
    ],
    ids=["usual group", "nested", "metadata", "metadata without prefix", "both"],
)
def test_every_way_to_say_that_it_is_rotated(tmp_path, marker, layers):
    weight = read(tmp_path, changed(int8.layer(NAME, WEIGHT, 256), comfy_quant=marker), layers)
    assert (weight.dequantise(torch.float32) - WEIGHT).norm() < 0.01 * WEIGHT.norm()


def test_a_layer_that_asks_for_full_precision_does_not_round_its_inputs(tmp_path):
    marker = int8.marker(convrot=True, full_precision_matrix_mult=True)
    weight = read(tmp_path, changed(int8.layer(NAME, WEIGHT, 256), comfy_quant=marker))
    expected = INPUTS @ int8.decoded(*int8.encoded(WEIGHT, 256), 256).T
    torch.testing.assert_close(weight.linear(INPUTS, None), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "layers", "words"),
    [
        ({"comfy_quant": int8.marker(format="asym_w4a8_int8")}, None, "as asym_w4a8_int8, which"),
        ({"comfy_quant": None}, {"elsewhere": {"format": "convrot_w4a4"}}, "as convrot_w4a4,"),
        ({"comfy_quant": int8.marker(format="a\x1b[2Jb")}, None, r"as a\?\[2Jb"),
        ({"comfy_quant": int8.marker(permuted=True)}, None, "int8_tensorwise with permuted"),
        ({"comfy_quant": int8.marker(convrot=True, convrot_groupsize=128)}, None, "groups of 128"),
        ({"comfy_quant": int8.marker(format="nvfp4")}, None, "nvfp4 in a layout that is not known"),
        ({"comfy_quant": int8.marker(convrot=True, group_size=64)}, None, "with a group_size"),
        ({"comfy_quant": int8.marker(params="convrot")}, None, "params that cannot be read"),
        ({"comfy_quant": None}, None, "int8 without ComfyUI's comfy_quant"),
        ({"comfy_quant": torch.zeros(9).byte()}, None, "comfy_quant cannot be read"),
        ({}, {NAME: {"format": "int8_tensorwise"}}, "two different recipes"),
        ({"weight_scale": torch.ones(24, 2)}, None, "a scale for each block"),
        ({"pre_quant_scale": torch.ones(512)}, None, "scales of an unknown kind"),
        ({"weight": WEIGHT, "weight_scale": None}, None, "rotated values"),
        ({"weight": torch.ones(24, 100, dtype=torch.int8)}, None, "not whole groups of 256"),
    ],
)
def test_what_would_draw_noise_is_refused(tmp_path, changes, layers, words):
    with pytest.raises(ModelError, match=words):
        read(tmp_path, changed(int8.layer(NAME, WEIGHT, 256), **changes), layers)


def test_a_rotation_that_names_no_layer_is_refused(tmp_path):
    metadata = {"_quantization_metadata": '{"convrot": true, "layers": {}}'}
    file = originals.save(int8.layer(NAME, WEIGHT, 0), tmp_path / "x.safetensors", metadata)
    with pytest.raises(ModelError, match="no word of which layers"):
        read_stored(file)


def test_an_unknown_recipe_is_refused_though_its_tensors_look_like_scaled_fp8(tmp_path):
    stored, _ = originals.quantised({f"{NAME}.weight": WEIGHT}, "scaled, newer names")
    assert read(tmp_path, changed(stored, comfy_quant=int8.marker(format="float8_e4m3fn")))
    with pytest.raises(ModelError, match="as float8_shuffled,"):
        read(tmp_path, changed(stored, comfy_quant=int8.marker(format="float8_shuffled")))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_mxfp8_scales_are_read_from_their_tiles(tmp_path, dtype):
    """Wider and taller than one tile, and no multiple of it."""
    weight = torch.randn(160, 192, generator=RANDOM) * torch.rand(160, 1, generator=RANDOM)
    stored, meant = originals.quantised({f"{NAME}.weight": weight}, "mxfp8")
    stored = changed(stored, weight_scale=stored[f"{NAME}.weight_scale"].view(dtype))
    assert torch.equal(read(tmp_path, stored).dequantise(torch.float32), meant[f"{NAME}.weight"])
