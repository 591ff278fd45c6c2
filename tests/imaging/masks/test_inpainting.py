import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardstudio.errors import BadInput
from shardstudio.imaging.control import maps
from shardstudio.imaging.masks import inpainting
from shardstudio.requests.tasks import InpaintRequest

SIDES = st.integers(1, 150)


def canvas(image, mask, native=32, **options):
    return inpainting.canvas(InpaintRequest(image=image, mask=mask, **options), native, 8)


def box_mask(size, box):
    mask = Image.new("L", size)
    mask.paste(255, box)
    return mask


@given(
    size=st.tuples(SIDES, SIDES),
    spot=st.tuples(st.floats(0, 0.99), st.floats(0, 0.99)),
    grow=st.integers(0, 9),
    feather=st.integers(0, 9),
    outpaint=st.tuples(*[st.sampled_from([0, 0, 5])] * 4),
    whole=st.booleans(),
    work=st.sampled_from([None, (32, 32), (64, 16)]),
)
def test_exactly_the_grown_and_feathered_mask_changes(
    size, spot, grow, feather, outpaint, whole, work
):
    before = np.random.default_rng(0).integers(0, 100, (size[1], size[0], 4), dtype=np.uint8)
    x, y = int(spot[0] * size[0]), int(spot[1] * size[1])
    options = {"grow": grow, "feather": feather, "outpaint": outpaint, "whole": whole, "size": work}
    made = canvas(Image.fromarray(before), box_mask(size, (x, y, x + 1, y + 1)), **options)
    image, mask = made.model_inputs()
    assert image.size == mask.size == made.size
    assert mask.getbbox()
    width, height = made.box[2] - made.box[0], made.box[3] - made.box[1]
    assert abs(width * made.size[1] - height * made.size[0]) <= max(made.size)  # not stretched

    left, top, right, bottom = outpaint
    after = np.asarray(made.merged(Image.new("RGB", made.size, "white")))
    assert after.shape == (size[1] + top + bottom, size[0] + left + right, 4)
    rows, columns = np.indices(before.shape[:2])
    distance = np.hypot(rows - y, columns - x)
    for amount, gap in zip(
        outpaint, (columns + 1, rows + 1, size[0] - columns, size[1] - rows), strict=True
    ):
        distance = np.minimum(distance, gap) if amount else distance
    inner = after[top : top + size[1], left : left + size[0]]
    assert np.array_equal((inner != before).any(axis=2), distance <= grow + feather)
    assert (inner[distance <= grow] == 255).all()
    assert (inner[..., 3] >= before[..., 3]).all()
    assert (after[:top] == 255).all() and (after[:, :left] == 255).all()


def test_a_spot_in_a_phone_photo_is_worked_on_at_full_detail():
    made = canvas(
        Image.new("RGB", (6000, 4000)), box_mask((1280, 853), (1200, 20, 1260, 60)), native=1024
    )
    assert (made.box, made.size) == ((4976, 0, 6000, 1024), (1024, 1024))


def test_inverting_swaps_what_is_kept():
    made = canvas(Image.new("RGB", (4, 1)), box_mask((4, 1), (0, 0, 1, 1)), invert=True)
    assert made.blend.tolist() == [[0, 255, 255, 255]]


@pytest.mark.parametrize(
    ("mask", "options", "words"),
    [
        (Image.new("L", (40, 20)), {}, "^The mask is empty"),
        (Image.new("RGBA", (40, 20), (255, 255, 255, 0)), {}, "^The mask is empty"),
        (Image.new("L", (40, 20), 255), {"invert": True}, "Inverted"),
        (Image.new("L", (20, 40), 255), {}, "mask is 20x40, which is not the shape of the 40x20"),
    ],
)
def test_a_useless_mask_is_named(mask, options, words):
    with pytest.raises(BadInput, match=words):
        canvas(Image.new("RGB", (40, 20)), mask, **options)


@given(shape=st.tuples(st.integers(200, 6000), st.integers(800, 1600)))
def test_the_size_follows_the_pictures_shape(shape):
    width, height = maps.size_like(shape, 1024, 16)
    assert width % 16 == height % 16 == 0
    assert width / height == pytest.approx(shape[0] / shape[1], rel=0.03)
    assert width * height == pytest.approx(1024**2, rel=0.03)


@pytest.mark.parametrize(("fit", "side"), [("crop", 40), ("pad", 20)])
def test_a_square_stays_square_in_another_shape(fit, side):
    picture = box_mask((200, 100), (80, 30, 120, 70)).convert("RGB")
    fitted = maps.padded(maps.fitted_region(picture, (100, 100), fit), (100, 100))
    assert (
        fitted.convert("L").point(lambda v: v > 127).getbbox()
        == (50 - side // 2,) * 2 + (50 + side // 2,) * 2
    )


def test_simple_maps():
    picture = Image.new("RGB", (256, 256), (60, 0, 0))
    picture.paste((0, 0, 0), (0, 0, 128, 256))
    edges = [
        maps.simple_map(picture, "canny", limits).getbbox() for limits in ((100, 200), (300, 400))
    ]
    assert edges == [(127, 0, 128, 256), None]
    assert maps.simple_map(picture, "gray", (0, 0)).getpixel((200, 0)) == (18, 18, 18)
    assert 20 < maps.simple_map(picture, "blur", (0, 0)).getpixel((128, 0))[0] < 45
