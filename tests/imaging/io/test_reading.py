"""Pictures as people save them read as a clean PNG does."""

import os
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from shardstudio.errors import BadInput
from shardstudio.imaging.io.reading import read_mask, read_picture

COLOURS = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (220, 220, 40)]], np.uint8)
CLEAN = Image.fromarray(COLOURS).resize((65, 33), Image.Resampling.NEAREST)
STORED_AS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def error(path, expected=CLEAN):
    return np.abs(
        np.asarray(read_picture(path).rgb, int) - np.asarray(expected.convert("RGB"))
    ).mean()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_format_in_every_orientation_under_a_wrong_name(tmp_path, kind, orientation):
    stored = CLEAN.transpose(Image.Transpose[STORED_AS[orientation]]) if orientation > 1 else CLEAN
    name = "фото [1] & 'x'.gif" if os.name == "nt" else "фото <1> & 'x'.gif"
    exif, path = Image.Exif(), tmp_path / name
    exif[0x0112] = orientation
    stored.save(
        path,
        kind,
        exif=exif.tobytes(),
        quality=95,
        **({"compression": "jpeg"} if kind == "TIFF" else {}),
    )
    assert error(path) < (1e-9 if kind == "PNG" else 6)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("BMP", "RGB"),
        ("GIF", "P"),
        ("PNG", "P"),
        ("TIFF", "CMYK"),
        ("PNG", "RGBA"),
        ("PNG", "L"),
        ("PNG", "LA"),
    ],
)
def test_every_mode(tmp_path, kind, mode):
    stored = CLEAN.quantize() if mode == "P" else CLEAN.convert(mode)
    stored.save(tmp_path / "picture", kind)
    assert error(tmp_path / "picture", CLEAN.convert("L") if mode[0] == "L" else CLEAN) == 0


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, kind):
    gray = CLEAN.convert("L")
    Image.fromarray(np.asarray(gray).astype(np.uint16) * 257).save(tmp_path / "deep", kind)
    assert error(tmp_path / "deep", gray) == 0


def test_alpha_and_profile_are_kept(tmp_path):
    profile, stored = (
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        CLEAN.copy(),
    )
    stored.putalpha(Image.linear_gradient("L").resize(CLEAN.size))
    stored.save(tmp_path / "a.png", icc_profile=profile)
    image = read_picture(tmp_path / "a.png").image()
    assert (image.tobytes(), image.info) == (stored.tobytes(), {"icc_profile": profile})


@pytest.mark.parametrize(
    ("mode", "ground", "paint"),
    [
        ("L", 0, 255),
        ("1", 0, 1),
        ("RGB", "black", "red"),
        ("RGBA", "black", "white"),
        ("RGBA", (255, 255, 255, 0), (0, 0, 0, 127)),
    ],
)
def test_masks_white_on_black_or_painted_on_transparency(mode, ground, paint):
    mask = Image.new(mode, (4, 1), ground)
    mask.paste(paint, (1, 0, 3, 1))
    assert read_mask(mask).tolist() == [[False, True, True, False]]


@given(
    kind=st.sampled_from(["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF"]),
    kept=st.floats(0, 0.9),
)
def test_a_truncated_file_is_named(tmp_path_factory, kind, kept):
    path = tmp_path_factory.mktemp("cut") / "holiday.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 48, 3), dtype=np.uint8)).save(
        path, kind
    )
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(BadInput, match=r"^The picture 'holiday.jpg' is (truncated|an empty file)"):
        read_picture(path)


@pytest.mark.parametrize("side", [10_001, 50_000])
def test_over_100_megapixels_is_refused_from_the_header(tmp_path, side):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT"))
    with pytest.raises(BadInput, match=r"'huge.png' has more than 100 megapixels"):
        read_picture(tmp_path / "huge.png")
