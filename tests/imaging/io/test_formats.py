"""A file that cannot be read gets its true cause, and a rare one that can is read rightly."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from shardstudio.errors import BadInput
from shardstudio.imaging.io import views
from shardstudio.imaging.io.reading import read_mask, read_picture, stored_size
from shardstudio.imaging.io.writing import write_png
from shardstudio.imaging.metadata import png_record
from shardstudio.store import indexing
from tests.imaging.files import chunk, png, tiff

RED = Image.new("RGB", (16, 16), (200, 30, 30))


def written(kind, image=RED):
    data = io.BytesIO()
    image.save(data, kind)
    return data.getvalue()


def box(brand):
    return b"\0\0\0\x18ftyp" + brand + bytes(12)


UNSUPPORTED = [
    (b'<?xml version="1.0"?>\n<!-- Inkscape -->\n<svg width="1"/>', "an SVG drawing"),
    (written("PDF"), "a PDF"),
    (written("EPS"), "a PostScript file"),
    (written("JPEG2000"), "a JPEG 2000 file"),
    (written("PPM"), "a Netpbm file"),
    (written("ICO"), "an icon file"),
    (written("DDS"), "a DDS texture"),
    (written("QOI"), "a QOI file"),
    (b"8BPS\0\1" + bytes(20), "a Photoshop file"),
    (b"\xff\x0a\xfa\x1f", "a JPEG XL file"),
    (b"\0\0\0\x0cJXL \r\n\x87\n", "a JPEG XL file"),
    (b"v/1\x01\2\0\0\0", "an OpenEXR file"),
    (box(b"qt  "), "a video"),
    (box(b"crx "), "a camera's RAW file"),
    (b"FUJIFILMCCD-RAW 0201", "a camera's RAW file"),
    (tiff(t50706=1), "a camera's RAW file"),  # DNG
    (tiff(t254=1, t330=8), "a camera's RAW file"),  # NEF and ARW, whose preview comes first
    (tiff(b"CR\2\0" + bytes(60)), "a camera's RAW file"),
    (tiff(t262=32803, t258=14), "a camera's RAW file"),
    (tiff(t258=32, t262=2, t277=3, t339=3), "a rare kind of TIFF (channels: 3, bits: 32)"),
    (tiff(t259=34887), "a TIFF with a rare compression"),
    (written("JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "a rare kind of JPEG"),
    (written("BMP")[:30] + b"\5" + written("BMP")[31:], "a rare kind of BMP"),
]


@pytest.mark.parametrize(("content", "what"), UNSUPPORTED, ids=[what for _, what in UNSUPPORTED])
@pytest.mark.parametrize("read", [read_picture, stored_size])
def test_an_unsupported_file_is_named_whatever_it_is_called(tmp_path, read, content, what):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(BadInput) as refusal:
        read(tmp_path / "a.png")
    assert str(refusal.value).startswith(f"The picture 'a.png' is {what}, which is not supported.")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("BMW, café\n".encode(), "is not a picture, but a text file"),
        ("notes".encode("utf-16"), "is not a picture, but a text file"),
        (b"<!DOCTYPE html><body><svg ></svg>", "is not a picture, but a text file"),
        (b"PK\3\4\0\0", "is not a picture, or not in a supported format"),
        (b"", "is an empty file"),
        (tiff(b"\xff" * 8, t259=8), "is truncated or damaged"),
        (tiff(struct.pack("<2h", -5, 5), t258=16, t339=2), "is gray with negative or 32-bit"),
    ],
)
def test_other_causes_are_told_apart_for_each_role(tmp_path, content, words):
    (path := tmp_path / "a.png").write_bytes(content)
    with pytest.raises(BadInput, match=f"^The mask 'a.png' {words}"):
        read_mask(path)
    with pytest.raises(BadInput, match=f"^The init image 'a.png' {words}"):
        read_picture(path, "init image")


@pytest.mark.parametrize(
    ("content", "levels"),
    [
        (tiff(b"\xff\xf8\x00", t258=12), [255, 128]),
        (tiff(struct.pack("<2H", 0, 55 * 257), t258=16, t262=0), [255, 200]),
    ],
    ids=["12 bits", "white is zero"],
)
def test_rare_gray_tiffs_are_scaled_rightly(tmp_path, content, levels):
    (tmp_path / "a.tif").write_bytes(content)
    assert np.asarray(read_picture(tmp_path / "a.tif").rgb)[0, :, 0].tolist() == levels


@pytest.mark.parametrize(
    ("bits", "key", "other"),
    [
        (1, [1], [0]),
        (2, [2], [3]),
        (4, [9], [0]),
        (8, [77], [78]),
        (16, [0x1234], [0x1235]),
        (8, [1, 2, 3], [1, 2, 4]),
        (16, [0x1234, 0x5678, 0xFFFF], [0x1234, 0x5679, 0xFFFF]),
    ],
)
def test_exactly_the_transparent_value_is_transparent(tmp_path, bits, key, other):
    path = png(tmp_path / "a.png", [[key, other]], bits, tRNS=np.array(key, ">u2").tobytes())
    image = np.asarray(read_picture(path).image())
    assert image[0, :, 3].tolist() == [0, 255]
    assert image[0, 1, 0] == round(other[0] * 255 / (2**bits - 1))


@pytest.mark.parametrize("add", ["add_text", "add_itxt"])
def test_megabytes_of_text_are_read(tmp_path, add):
    info = PngImagePlugin.PngInfo()
    getattr(info, add)("XML:com.adobe.xmp", "<x>step</x>" * 200_000, zip=True)
    RED.save(tmp_path / "a.png", pnginfo=info)
    assert read_picture(tmp_path / "a.png").rgb.tobytes() == RED.tobytes()


def test_a_result_with_a_large_profile_and_prompt_opens_everywhere(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(2**21)
    RED.save(tmp_path / "photo.jpg", icc_profile=profile)
    record = {"pipeline": "inpaint", "prompt": "猫 " * 400_000, "loras": [], "model": "m"}
    record |= {"steps": 1, "guidance": 1, "seed": 1, "size": [16, 16]}
    image = read_picture(tmp_path / "photo.jpg").image()
    path = write_png(image, tmp_path / "result.png", record)
    assert read_picture(path).icc_profile == profile
    assert png_record.read_record(path)["prompt"] == record["prompt"]
    assert indexing.entry_of(path).prompt == "猫 " * 100
    assert Image.open(io.BytesIO(views.thumbnail(path))).size == RED.size


@pytest.mark.parametrize(("kind", "place"), [(b"iCCP", 33), (b"zTXt", 33), (b"zTXt", -12)])
def test_the_limit_on_text_is_stated(tmp_path, kind, place):
    data, large = written("PNG"), chunk(kind, b"a\0\0" + zlib.compress(bytes(65 * 2**20), 1))
    (tmp_path / "a.png").write_bytes(data[:place] + large + data[place:])
    with pytest.raises(BadInput, match="has more than 64 MiB of text or of colour profile"):
        read_picture(tmp_path / "a.png")
