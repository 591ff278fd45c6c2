"""However a file states its colours, they look the same to a model and in the result."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from shardstudio.errors import BadInput
from shardstudio.imaging.io import icc
from shardstudio.imaging.io.reading import read_mask, read_picture
from shardstudio.imaging.io.writing import write_png
from shardstudio.imaging.masks import inpainting
from shardstudio.requests.tasks import InpaintRequest
from tests.imaging.files import png

STORED = 200, 60, 40
# From CSS Color 4's matrices and curves.
IF_P3, IF_LINEAR = (217, 42, 23), (229, 133, 110)
LINEAR = struct.pack(">I", 100_000)
P3 = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def gap(image, expected):
    return np.abs(np.asarray(image, int) - expected).max()


def canvas(path, size):
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, size[0] // 2, size[1]))
    return inpainting.canvas(InpaintRequest(image=path, mask=mask), 16, 8)


@pytest.mark.parametrize(
    ("chunks", "looks"),
    [
        ({"gAMA": LINEAR}, IF_LINEAR),
        ({"gAMA": struct.pack(">I", 45455)}, STORED),
        ({"gAMA": bytes(4), "cHRM": bytes(32)}, STORED),
        ({"tEXt": b"gamma\x001.0"}, STORED),
        ({"cHRM": P3}, IF_P3),
        ({"sRGB": b"\0", "gAMA": LINEAR, "cHRM": P3}, STORED),
        ({"iCCP": b"a\0\0" + zlib.compress(SRGB_PROFILE), "gAMA": LINEAR}, STORED),
        ({"iCCP": b"a\0\0" + zlib.compress(SRGB_PROFILE[:150])}, STORED),
        ({"cICP": b"\x0c\x0d\0\1", "iCCP": b"a\0\0" + zlib.compress(SRGB_PROFILE)}, IF_P3),
        ({"cICP": b"\1\x08\0\1", "sRGB": b"\0"}, IF_LINEAR),
    ],
)
def test_a_png_keeps_its_values_and_its_look(tmp_path, chunks, looks):
    path = png(tmp_path / "a.png", np.full((16, 16, 3), STORED), **chunks)
    assert gap(read_picture(path).flattened(), looks) <= 1
    made = canvas(path, (16, 16))
    seen, _ = made.model_inputs()
    assert gap(seen, looks) <= 1
    result = write_png(made.merged(seen), tmp_path / "result.png", None)
    assert gap(read_picture(result).flattened(), looks) <= 1
    assert gap(read_picture(result).rgb.crop((8, 0, 16, 16)), STORED) == 0


def test_the_narrow_range_of_video_is_widened(tmp_path):
    path = png(tmp_path / "a.png", [[[16, 126, 235]]], cICP=b"\1\x0d\0\0")
    assert gap(read_picture(path).flattened(), (0, 128, 255)) == 0


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_deep_linear_light_keeps_its_shadows(tmp_path, channels):
    values = np.full((1, 3, channels), 65535)
    values[0, :, :3] = np.array([[100], [200], [14_146]])
    picture = read_picture(png(tmp_path / "a.png", values, 16, gAMA=LINEAR))
    assert np.asarray(picture.flattened())[0, :, 0].tolist() == [5, 10, 128]


def tagged(path, primaries, transfer):
    image = Image.new("RGB", (64, 64), STORED)
    if path.suffix == ".heic":
        codes = {"color_primaries": primaries, "transfer_characteristics": transfer}
        image.save(path, quality=100, matrix_coefficients=6, full_range_flag=1, **codes)
    else:
        image.save(path, quality=100)
        tag = b"nclx" + struct.pack(">2H", primaries, transfer)
        path.write_bytes(path.read_bytes().replace(b"nclx\0\1\0\x0d", tag))
    return path


@pytest.mark.parametrize("name", ["a.heic", "a.avif"])
def test_the_colour_tag_of_heic_and_avif(tmp_path, name):
    path = tmp_path / name
    assert gap(read_picture(tagged(path, 12, 13)).flattened(), IF_P3) <= 3
    assert gap(read_picture(tagged(path, 1, 8)).flattened(), IF_LINEAR) <= 3
    assert read_picture(tagged(path, 2, 2)).icc_profile is None
    with pytest.raises(BadInput, match=r"is in HDR \(PQ\), which is not supported"):
        read_picture(tagged(path, 9, 16))


@pytest.mark.parametrize("mode", ["L", "LA", "I;16"])
def test_a_gray_profile_is_applied_to_a_picture_but_not_to_a_mask(tmp_path, mode):
    linear = icc.profile_for(icc.SRGB_PRIMARIES, 1.0)
    profile = linear.replace(b"mntrRGB ", b"mntrGRAY").replace(b"rTRC", b"kTRC")
    level = {"L": 100, "LA": (100, 255), "I;16": 100 * 257}[mode]
    image = Image.new(mode, (2, 1), level)
    image.putpixel((1, 0), (255, 255) if mode == "LA" else 65535 if mode == "I;16" else 255)
    image.save(tmp_path / "a.png", icc_profile=profile)
    assert gap(read_picture(tmp_path / "a.png").image().convert("L"), [[168, 255]]) <= 1
    assert read_mask(tmp_path / "a.png").tolist() == [[False, True]]


def test_colours_beyond_srgb_get_no_seam(tmp_path):
    made = canvas(png(tmp_path / "a.png", np.full((16, 16, 3), (10, 240, 10)), cHRM=P3), (16, 16))
    assert gap(made.merged(made.model_inputs()[0]), (10, 240, 10)) == 0
