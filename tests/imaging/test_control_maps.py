"""Line maps, and every map of a picture with transparency."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from shardstudio.imaging.control.maps import simple_map
from shardstudio.imaging.io.reading import read_picture
from shardstudio.pipelines.picture_work import control_region
from shardstudio.requests.tasks import Control
from tests import tiny

SIZE = 192, 128
LINE_MAPS = ("soft-edge", "line-art")
EDGE_MAPS = ("canny", *LINE_MAPS)
MAPS = ("none", "gray", "blur", "depth", *EDGE_MAPS)


def made(image, kind):
    """For depth, what its model would be shown."""
    control = Control(image=image, preprocess=kind)
    region = control_region(read_picture(image), control, image.size, "crop")
    return np.asarray(simple_map(region, kind, (100, 200)), dtype=int)


def drawing(*inks, paper=(0, 0, 0, 0)):
    """A stroke in each ink, along the rows 30, 60 and so on."""
    image = Image.new("RGBA", SIZE, paper)
    for index, ink in enumerate(inks, 1):
        ImageDraw.Draw(image).line((20, 30 * index, 170, 30 * index), ink, width=3)
    return image


def cut_out(photo):
    image = Image.new("RGBA", SIZE)
    image.paste(photo.resize((96, 64)), (48, 32))
    return image


def on(colour, image):
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")


@pytest.mark.parametrize("kind", LINE_MAPS)
@pytest.mark.parametrize(
    ("ink", "paper"),
    [("black", "white"), ("white", "black"), ("#999", "ivory"), ("yellow", "white")],
)
def test_a_stroke_becomes_one_white_line_on_black(kind, ink, paper):
    column = made(drawing(ink, paper=paper), kind)[:, 96, 0]
    assert column.argmax() in (29, 30, 31)
    assert column[30] > 230
    assert not column[:24].any()
    assert not column[37:].any()


@pytest.mark.parametrize("kind", LINE_MAPS)
@pytest.mark.parametrize("size", [SIZE, (2048, 1024)])
def test_a_photo_gives_its_edges_and_not_its_grain(kind, size):
    """Its halves are equally light, and differ only in colour."""
    (width, height), middle = size, size[0] // 2
    photo = np.full((height, width, 3), (190, 90, 90))
    photo[:, middle:] = 60, 150, 120
    grain = np.random.default_rng(0).normal(0, 3, photo.shape)
    lines = made(Image.fromarray((photo + grain).astype(np.uint8)), kind)[..., 0]
    assert lines.shape == (height, width)
    assert lines[:, middle - 4 : middle + 4].max(axis=1).min() > 200
    assert np.delete(lines, np.s_[middle - 14 : middle + 14], axis=1).mean() < 0.5


def test_a_weak_soft_edge_is_dimmer_than_a_strong_one():
    steps = np.repeat(np.array([20, 45, 220], np.uint8), 64)
    row = made(Image.fromarray(np.tile(steps, (128, 1))), "soft-edge")[64, :, 0]
    assert 0 < row[:96].max() < row[96:].max() / 2


@pytest.mark.parametrize("kind", LINE_MAPS)
@pytest.mark.parametrize("size", [(16, 16), (300, 1), (1, 300)])
def test_a_plain_picture_has_no_lines(kind, size):
    assert not made(Image.new("RGB", size, "gray"), kind).any()


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize("ink", ["black", "white", "#202040", "#ffffa0"])
def test_lines_on_transparency_show_in_every_map(kind, ink):
    column = made(drawing(ink), kind)[:, 96]
    assert abs(column[26:35] - column[100]).max() > 128


@pytest.mark.parametrize("ink", ["black", "#202040", (0, 0, 0, 60)])
def test_dark_lines_as_a_ready_made_map_are_white_on_black(ink):
    assert (made(drawing(ink), "none") == made(drawing("white", paper="black"), "none")).all()


@pytest.mark.parametrize("kind", EDGE_MAPS)
def test_no_ink_of_a_drawing_on_transparency_is_lost(kind):
    expected = made(drawing("black", "black", "black", paper="white"), kind)
    assert (made(drawing("black", "white", "red"), kind) == expected).all()


def test_a_pose_on_transparency_keeps_its_colours():
    pose = drawing("#000099", "#990000", "#009900")
    assert (made(pose, "none") == np.asarray(on("black", pose))).all()


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize("brightness", [1, 0.3])
def test_a_cut_out_photo_stays_a_photo(kind, brightness):
    image = cut_out(tiny.picture().point(lambda level: level * brightness))
    flat = on("black" if kind == "none" else "white", image)
    assert (made(image, kind) == made(flat, kind)).all()


@pytest.mark.parametrize("kind", EDGE_MAPS)
def test_a_white_cut_out_keeps_its_outline_and_its_details(kind):
    row = made(cut_out(ImageOps.expand(Image.new("RGB", (8, 8)), 12, "white")), kind)[64, :, 0]
    assert row[44:52].max() > 200
    assert row[80:88].max() > 200


@pytest.mark.parametrize("kind", MAPS)
def test_colours_hidden_under_transparency_have_no_effect(kind):
    noise = np.random.default_rng(0).integers(0, 256, (*SIZE[::-1], 3), dtype=np.uint8)
    for image in (drawing("black"), drawing("white"), cut_out(tiny.picture()), drawing()):
        values = np.array(image)
        is_hidden = values[..., 3] == 0
        values[is_hidden, :3] = noise[is_hidden]
        assert (made(Image.fromarray(values), kind) == made(image, kind)).all()
