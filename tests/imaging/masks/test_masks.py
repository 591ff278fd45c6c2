"""A mask means the same area however it was made, and a judgement is told."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from shardstudio.imaging.io.reading import read_mask, read_mask_with_notice

SIZE, BOX, CLEAR = (64, 64), (16, 16, 40, 40), (255, 0, 255, 0)
AREA = np.zeros(SIZE, bool)
AREA[16:40, 16:40] = True
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
WHITE, ERASED, PAINTED = "Its white part", "erased from it", "its paint is the area"


def made(ground, *strokes):
    """A stroke is a colour for the box, or a colour and its own box."""
    is_picture = isinstance(ground, Image.Image)
    image = ground.convert("RGBA") if is_picture else Image.new("RGBA", SIZE, ground)
    for stroke in strokes:
        image.paste(*(stroke if isinstance(stroke, list) else [stroke, BOX]))
    return image


def with_alpha(image, inside, outside=255):
    """The colours stay under the transparency, as in ComfyUI's masks."""
    alpha = Image.fromarray(np.where(AREA, inside, outside).astype(np.uint8))
    return Image.merge("RGBA", (*image.convert("RGB").split(), alpha))


SPECK = [CLEAR, (0, 0, 1, 1)]
CASES = {
    "white on black": (made("black", "white"), None),
    "all half opaque": (with_alpha(made("black", "white"), 128, 128), None),
    "a speck": (made("black", "white", SPECK), WHITE),
    "a white speck": (made("black", "white", [(255, 255, 255, 0), (0, 0, 1, 1)]), WHITE),
    "red with a speck": (made("black", "red", SPECK), WHITE),
    "a clear margin": (made("black", "white", [CLEAR, (48, 0, 64, 64)]), WHITE),
    "zeros and ones": (made("black", (1, 1, 1)), "very dark"),
    "white paint": (made(CLEAR, "white"), None),
    "black paint": (made(CLEAR, "black"), None),
    "faint paint": (made(CLEAR, (0, 0, 90, 20)), None),
    "paint over a hidden photo": (with_alpha(made(PHOTO, "red"), 128, 0), None),
    "two brushes": (made(CLEAR, "white", ["black", (16, 16, 40, 28)]), PAINTED),
    "a hole in a photo": (with_alpha(PHOTO, 0), ERASED),
    "a half-erased hole": (with_alpha(PHOTO, 128), ERASED),
    "a hole in a gray photo": (with_alpha(PHOTO.convert("L"), 0), ERASED),
    "a hole in a dark photo": (with_alpha(PHOTO.point(lambda v: v // 8), 0), ERASED),
    "a hole in a drawing": (made("skyblue", ["green", (0, 44, 64, 64)], CLEAR), ERASED),
    "a hole in a page": (made("white", ["black", (4, 4, 60, 8)], CLEAR), ERASED),
    "a hole in black": (made("black", CLEAR), ERASED),
}


@pytest.mark.parametrize("name", CASES)
def test_each_way_to_mark_an_area(name):
    mask, words = CASES[name]
    area, notice = read_mask_with_notice(mask)
    assert np.array_equal(area, AREA)
    assert words in notice if words else notice is None


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (made("white", CLEAR), None),
        (made((255, 0, 0, 128), CLEAR), PAINTED),
        (made("white", "black", [CLEAR, (20, 20, 21, 21)]), WHITE),
        (with_alpha(PHOTO, 255, 0), ERASED),
    ],
)
def test_an_area_that_is_most_of_the_picture(mask, words):
    area, notice = read_mask_with_notice(mask)
    assert np.array_equal(area, ~AREA)
    assert words in notice if words else notice is None


def test_a_soft_mask_or_a_small_spot_with_a_speck_means_its_white():
    soft = made("black", "white").filter(ImageFilter.GaussianBlur(2))
    spot = Image.new("RGB", (600, 600))
    spot.putpixel((300, 300), (255, 255, 255))
    for mask in (soft, spot):
        assert np.array_equal(read_mask(made(mask, SPECK)), read_mask(mask))
        assert read_mask(mask).any()


@pytest.mark.parametrize("kind", ["WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("name", ["a speck", "black paint", "a hole in a photo"])
def test_a_lossy_format_changes_little(tmp_path, kind, name):
    CASES[name][0].save(tmp_path / "mask", kind, quality=80)
    assert (read_mask(tmp_path / "mask") != AREA).mean() < 0.01


def test_a_photo_given_as_the_mask_gets_a_notice():
    assert "many grays or colours" in read_mask_with_notice(PHOTO).notice
