"""A result in each format, with its settings and with what its photo brought."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from PIL.ExifTags import Base as Tag

from shardstudio.imaging.io import icc
from shardstudio.imaging.io.reading import read_picture
from shardstudio.imaging.io.writing import Encoding, write_draft
from shardstudio.imaging.metadata.parameters import parameters_text
from shardstudio.imaging.metadata.photo_details import Details, keep_colour_space, read_details
from shardstudio.imaging.metadata.png_record import read_record, read_settings
from tests import jobs, tiny
from tests.imaging import photos
from tests.imaging.photos import TEXTS
from tests.ui.serving import ROOT

FORMATS = ("png", "jpeg", "webp")
RECORD = read_record(ROOT / "tests/released/flux.png") | {"prompt": 'a <cat> & "猫" 🐈\x01'}
P3 = icc.profile_for((0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06), None)
SAVED = {
    "camera.jpg": {"exif": photos.exif()},
    "latin.jpg": {"exif": photos.exif("latin-1")},
    "lightroom.jpg": {"exif": photos.exif("ascii"), "xmp": photos.XMP},
    "photoshop.jpg": {"extra": photos.iptc(), "dpi": (300, 300)},
    "texts.png": {"pnginfo": photos.png_texts(), "dpi": (300, 300)},
    "exif.png": {"exif": photos.exif()},
    "scan.tif": {"tiffinfo": {Tag.XMLPacket: photos.XMP}, "dpi": (300, 300)},
    "web.webp": {"exif": photos.exif("ascii"), "xmp": photos.XMP},
    "phone.heic": {"exif": photos.exif()},
    "new.avif": {"exif": photos.exif("ascii"), "xmp": photos.XMP},
}


def written(tmp_path, kind, image=None, record=RECORD, details=None, **options):
    path, encoding = tmp_path / f"result.{kind}", Encoding(kind, **options)
    result = write_draft(image or tiny.picture(), path, record, details or Details(), encoding)
    return path, result


@pytest.mark.parametrize("name", SAVED)
def test_the_details_are_found_wherever_a_program_keeps_them(tmp_path, name):
    assert read_details(photos.save(tmp_path / name, **SAVED[name])) == Details(TEXTS, (300, 300))


def test_nothing_is_made_up_and_damage_is_told(tmp_path):
    bare = Image.Exif()
    bare.update({Tag.Make: "Nikon", Tag.ImageDescription: 'Workflow:{"nodes": []}'})
    for name in ("a.jpg", "a.png", "a.tif"):
        assert read_details(photos.save(tmp_path / name, exif=bare.tobytes())) == Details()
    cut = read_details(photos.save(tmp_path / "b.jpg", exif=photos.exif(), xmp=photos.XMP[:300]))
    assert cut.texts == TEXTS and "'b.jpg' is damaged" in cut.notices[0]
    turned = photos.save(tmp_path / "c.jpg", exif=photos.exif(orientation=6, dpi=(300, 150)))
    assert read_details(turned).dpi == (150, 300)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_keeps_the_settings_the_details_and_the_profile(tmp_path, kind):
    image, details = tiny.picture(), Details(TEXTS, (300, 150))
    image.info["icc_profile"] = P3
    path, result = written(tmp_path, kind, image, details=details)
    assert result == (kind, []) and not photos.has_location(path)
    assert (read_record(path), read_details(path)) == (RECORD, details)
    assert read_settings(path)["parameters"] == parameters_text(RECORD)
    with Image.open(path) as opened:
        exif = opened.getexif()
        assert (opened.format.lower(), opened.info["icc_profile"]) == (kind, P3)
        assert exif[Tag.Copyright].encode("latin-1").decode() == TEXTS["copyright"]
        assert exif[Tag.Orientation] == 1
        if kind != "png":  # as piexif, and so Forge, reads it
            comment = exif.get_ifd(ExifTags.IFD.Exif)[Tag.UserComment]
            assert comment == b"UNICODE\0" + parameters_text(RECORD).encode("utf-16-be")
    photo = photos.save(tmp_path / "photo.jpg")
    assert photos.has_location(written(tmp_path, kind, location_from=photo)[0])


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_a_stored_sample_restores_and_quality_sets_the_size(tmp_path, kind):
    sample = ROOT / f"tests/imaging/metadata/stored/upscale-v1.{kind}"
    assert (read_record(sample)["prompt"], read_record(sample)["scale"]) == ("a 猫 & a <dog>", 1.5)
    noise = Image.effect_noise((64, 64), 40).convert("RGB")
    sizes = [written(tmp_path, kind, noise, quality=q)[0].stat().st_size for q in (30, None, 99)]
    assert sizes == sorted(set(sizes))


def test_transparency_stays_or_is_told_of(tmp_path):
    image = Image.merge("RGBA", (*Image.new("RGB", (32, 32), "red").split(), tiny.mask()))
    path, result = written(tmp_path, "webp", image, quality=100)
    assert np.array_equal(jobs.pixels(path), image) and not result.notices
    path, result = written(tmp_path, "jpeg", image)
    assert "no transparency" in result.notices[0] and jobs.pixels(path)[0, 0].min() > 250
    image.putalpha(255)
    assert written(tmp_path, "jpeg", image)[1].notices == []


def test_what_a_format_cannot_hold_costs_no_picture(tmp_path):
    path, result = written(tmp_path, "webp", Image.new("RGB", (16384, 1)))
    assert result.format == "png" and "16,383" in result.notices[0]
    long = RECORD | {"prompt": "猫" * 20_000}
    path, result = written(tmp_path, "jpeg", record=long, details=Details(TEXTS))
    assert "too long for a JPEG" in result.notices[0] and read_details(path).texts == TEXTS


def test_a_change_of_colour_space_gets_a_notice(tmp_path):
    def notices(mode="RGB", result=None, **options):
        photo = photos.save(tmp_path / "a.jpg", tiny.picture().convert(mode), quality=90, **options)
        return keep_colour_space(result or tiny.picture(), photo)

    assert notices("CMYK") == ["'a.jpg' is in CMYK, and its result is in sRGB."]
    assert "in gray" in notices("L")[0] and "From the colour tag" in notices(icc_profile=P3)[0]
    kept, plain = tiny.picture(), tiny.picture()
    kept.info["icc_profile"] = P3
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert notices() == notices(result=kept, icc_profile=P3) == []
    assert (notices(result=plain, icc_profile=srgb), plain.info) == ([], {"icc_profile": srgb})


def test_rarer_ways_to_say_the_same(tmp_path):
    tags, raw = Image.Exif(), PngImagePlugin.PngInfo()
    rights, caption = "© O\u2019Neil \u2013 “Studio”", "Oak ladder. Steps: 3, height 80 cm"
    tags.update({Tag.Copyright: rights.encode("cp1252"), Tag.ImageDescription: caption})
    tags.update({Tag.XResolution: 72, Tag.YResolution: 72})
    photo = photos.save(tmp_path / "a.jpg", exif=tags.tobytes(), dpi=(300, 300))
    assert read_details(photo) == Details({"copyright": rights, "caption": caption}, (300, 300))
    assert "has no location" in written(tmp_path, "jpeg", location_from=photo)[1].notices[0]
    raw.add_text(
        "Raw profile type xmp", f"\nxmp\n {len(photos.XMP)}\n{photos.XMP.hex()}\n", zip=True
    )
    assert read_details(photos.save(tmp_path / "a.png", pnginfo=raw)).texts == TEXTS


def test_a_cameras_adobe_rgb_is_read_as_that(tmp_path):
    tags = Image.Exif()
    inner = {Tag.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: "R03"}}
    tags.get_ifd(ExifTags.IFD.Exif).update(inner)
    green = Image.new("RGB", (8, 8), (100, 150, 100))
    photo = photos.save(tmp_path / "_DSC0001.jpg", green, exif=tags.tobytes(), quality=100)
    assert read_picture(photo).flattened().getpixel((0, 0)) == pytest.approx((66, 151, 97), abs=3)
    assert "its result is in sRGB" in keep_colour_space(tiny.picture(), photo)[0]
