import struct
import time
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardstudio.errors import BadInput
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records.request_records import request_of
from shardstudio.pipelines.records.restoring import Restored, restore
from shardstudio.requests.tasks import Lora
from tests.imaging.metadata.foreign import assert_notes, find, png, restored, values
from tests.imaging.metadata.test_metadata import STORED

SDXL = r"""a (red:1.3) dog \(toy\), <lora:ink:0.6>
on grass <lora:film v1.5>
Negative prompt: blur,
text
Steps: 30, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 6.5, Seed: 5, Size: 832x1216, \
Model hash: 31e35c80fc, Model: juggernautXL, VAE: sdxl_vae.safetensors, \
Lora hashes: "ink: 1a, Seed: 2b", Version: v1.10.1""".replace("\\\n", "")
FORGE = (
    "a sign \\(red\\)\nSteps: 20, Sampler: Euler, Schedule type: Simple, CFG scale: 1, "
    "Distilled CFG Scale: 2.5, Seed: 7, Size: 896x1152, Model: flux1-dev, Version: f2.0.1v1.10.1, "
    "Module 1: t5xxl_fp16, Module 2: ae, Module 3: clip_l"
)


def test_our_own_png_is_restored_whole_and_nothing_is_looked_up():
    path = STORED / "inpaint-v1.png"
    assert restore(path, None) == Restored(request_of(read_record(path)), None, ())


def test_automatic1111(tmp_path):
    result = restored(tmp_path, parameters=SDXL)
    assert (result.tool, result.request.kind) == ("Automatic1111", "flux")
    assert values(result, "prompts", "negative_prompt", "emphasis") == (
        ("a (red:1.3) dog \\(toy\\), \non grass",),
        "blur,\ntext",
        True,
    )
    assert values(result, "steps", "guidance", "seed", "size") == (30, 6.5, 5, (832, 1216))
    assert values(result, "sampler", "strength") == ("dpm++-2m-karras", None)
    assert values(result, "model", "vae") == ("here/juggernautXL", "here/sdxl_vae")
    assert result.request.loras == (Lora("here/ink", 0.6), Lora("here/film v1.5"))
    assert_notes(result, "other noise")


def test_forge_flux(tmp_path):
    result = restored(tmp_path, parameters=FORGE)
    assert (result.tool, result.request.kind) == ("Forge", "flux")
    assert values(result, "prompts", "guidance", "strength") == (("a sign (red)",), 2.5, None)
    assert values(result, "vae", "text_encoder", "text_encoder_2") == (
        "here/ae",
        "here/clip_l",
        "here/t5xxl_fp16",
    )
    assert_notes(result, "other noise")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("Model: painter", ("inpaint", "here/painter", 4, 0.5)),
        ("Model: changer", ("edit", "here/changer", 4, None)),
        ("Model: small, Distilled CFG Scale: 3", ("flux", "here/small", 4, None)),
        ("Model: gone, Distilled CFG Scale: 3", ("flux", None, 3, 0.5)),
        ("Model: gone, Module 1: t5xxl_fp8", ("flux", None, 4, 0.5)),
        ("Model: pixelwave_schnell", ("flux", "here/flux-schnell", 4, 0.5)),
        ("Model: myFluxMix", ("flux", None, 4, 0.5)),
        ("Model: flux1-fill-dev", ("inpaint", "here/flux-fill", 4, 0.5)),
        ("Model: flux1-kontext-dev", ("edit", None, 4, None)),
        ("Model: dreamshaper_8", ("flux", "here/sdxl-base", 4, 0.5)),
        ("Model: dreamshaper_8, Mask blur: 4", ("inpaint", None, 4, 0.5)),
    ],
)
def test_the_task_follows_the_model_or_else_the_hints(tmp_path, fields, expected):
    text = f"a\nSteps: 4, CFG scale: 4, Denoising strength: 0.5, {fields}"
    got = restored(tmp_path, parameters=text).request
    assert (got.kind, got.model, got.guidance, getattr(got, "strength", None)) == expected


@pytest.mark.parametrize(
    ("fields", "sampler", "notes"),
    [
        ("DPM++ 2M SDE Karras", "dpm++-2m-sde-karras", ()),
        ("DPM++ 2M", "dpm++-2m", ()),
        ("DPM++ 2M, Schedule type: Automatic", "dpm++-2m-karras", ()),
        ("Euler a, Schedule type: Automatic", "euler-a", ()),
        ("Euler a, Schedule type: Karras", "euler-a", ("no karras schedule",)),
        ("Restart", "default", ("Restart is not here",)),
    ],
)
def test_samplers_of_old_and_new_versions(tmp_path, fields, sampler, notes):
    result = restored(tmp_path, parameters=f"Steps: 4, Model: juggernautXL, Sampler: {fields}")
    assert result.request.sampler == sampler
    assert_notes(result, *notes)


def test_what_cannot_be_restored_costs_only_itself(tmp_path):
    result = restored(
        tmp_path,
        parameters="[a:b:0.5] <lora:ink:9> <lora:someone/repo:1> <lora:film v1.5:0.2:0.5>\n"
        "Steps: 20, CFG scale: nan, Seed: -1, Size: 8x8, Model: /etc/model, VAE: ../vae, "
        "Denoising strength: 0.3, Hires upscale: 2, Hires upscaler: Latent, Clip skip: 3, "
        'ADetailer model: face.pt, Refiner: x, ControlNet 0: "Module: canny, Model: y", Eta: 0.5\n'
        "Template: a",
    )
    assert values(result, "steps", "strength", "loras") == (
        20,
        None,
        (Lora("here/film v1.5", 0.5),),
    )
    assert values(result, "guidance", "seed", "size", "vae") == (None,) * 4
    assert values(result, "model", "clip_skip") == ("here/sdxl-base", 3)
    assert_notes(
        result,
        *("guidance is nan", "seed is -1", "size width", "/etc/model", "../vae", "someone/repo"),
        *("weight is 9", "one weight", "Hires fix", "ADetailer", "refiner"),
        *("ControlNets", "Eta", "[from:to:when]"),
    )


def test_a_part_or_a_size_that_the_model_would_refuse_is_not_restored(tmp_path):
    text = "a\nSteps: 4, Model: flux1-dev, VAE: sdxl_vae, Size: 1360x792"
    result = restored(tmp_path, parameters=text)
    assert values(result, "vae", "size") == (None, (1360, 784))
    assert_notes(result, "'sdxl_vae' is not for Flux", "cut to 1360x784")


def test_loras_beyond_the_limit_are_named(tmp_path):
    result = restore(png(tmp_path / "a.png", parameters=SDXL), find, most_loras=1)
    assert result.request.loras == (Lora("here/ink", 0.6),)
    assert_notes(result, "Left out: film v1.5", "other noise")


def with_last_chunk(path, kind, body):
    whole = png(path).read_bytes()
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    path.write_bytes(whole[:-12] + chunk + whole[-12:])
    return path


TEXT = "café\nSteps: 4, Seed: 5, Size: 64x64"


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (b"tEXt", TEXT.encode("latin-1")),
        (b"zTXt", b"\0" + zlib.compress(TEXT.encode("latin-1"))),
        (b"iTXt", b"\0\0en\0\0" + TEXT.encode()),
        (b"iTXt", b"\1\0\0\0" + zlib.compress(TEXT.encode())),
    ],
    ids=["tEXt", "zTXt", "iTXt", "packed iTXt"],
)
def test_any_text_chunk_is_read_after_the_picture(tmp_path, kind, data):
    path = with_last_chunk(tmp_path / "a.png", kind, b"parameters\0" + data)
    assert restore(path, find).request.prompts == ("café",)
    with pytest.raises(BadInput, match="another tool's settings, not"):
        read_record(path)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (b"tEXt", b'parameters\0{"prompt": "a", "steps": 4}'),
        (b"tEXt", b"workflow\0{}"),
        (b"tEXt", b"prompt\0" + b"[" * 100_000),
        (b"zTXt", b"parameters\0\0not packed"),
    ],
    ids=["json", "no graph", "deep", "damaged"],
)
def test_settings_that_cannot_be_read_are_not_blamed_on_an_editor(tmp_path, kind, body):
    with pytest.raises(BadInput, match="another tool's settings, but"):
        restore(with_last_chunk(tmp_path / "a.png", kind, body), find)


@pytest.mark.parametrize("piece", ["a", " ", ",a", ',a: "', "[", "[:", ":1", "<lora:ink:1>", "\\"])
def test_a_long_text_takes_no_long_time(tmp_path, piece):
    filler, start = piece * (300_000 // len(piece)), time.process_time()
    text = f"x{filler}\nSteps: 4, Model: flux1-dev, {filler}, Sampler: {filler}"
    result = restored(tmp_path, parameters=text)
    assert time.process_time() - start < 5
    assert result.request.steps == 4 and len("".join(result.notes)) < 5000


NAMES = st.sampled_from(
    [
        *("Steps", "Sampler", "Schedule type", "CFG scale", "Distilled CFG Scale", "Seed", "Size"),
        *("Model", "VAE", "Module 1", "Denoising strength", "Clip skip"),
    ]
)
ODD = st.sampled_from(["9" * 400, "9" * 5000, "inf", "1e99x-1", '"\\ud800"', '"', "small", "Euler"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(), ODD, st.dictionaries(NAMES, ODD | st.text(max_size=5)))
def test_any_fields_give_a_request_with_no_name_from_the_file(tmp_path, prompt, weight, fields):
    line = "".join(f", {name}: {value}" for name, value in fields.items())
    result = restored(tmp_path, parameters=f"{prompt}<lora:ink:{weight}>\nSteps: 1{line}")
    assert all(note.isprintable() and len(note) < 1000 for note in result.notes)
    assert values(result, "model", "vae") in {
        (name, None) for name in (None, "here/small", "here/sdxl-base")
    }
