"""From the model's masks to outlines."""

import cv2
import numpy as np
import pytest
from PIL import Image

from shardstudio.imaging.masks import outlines

SIZE = 1024, 512


def logits(*boxes, holes=(), firm=10.0):
    values = np.full(SIZE[::-1], -10, np.float32)
    for level, group in ((firm, boxes), (-10, holes)):
        for left, top, right, bottom in group:
            values[top:bottom, left:right] = level
    return values


def found(*scored, point=(300, 200), size=SIZE):
    guesses = (outlines.guess(values, score, point, size) for values, score in scored)
    return outlines.candidates(filter(None, guesses), size)


def bounds(ring):
    return (*np.min(ring, axis=0), *np.max(ring, axis=0))


def filled(outline):
    """By the even-odd rule, with a fine enough grid to tell the side of a pixel's centre."""
    rings = [(np.array(ring) * 4).round().astype(np.int32) for ring in outline]
    return cv2.fillPoly(np.zeros((4 * SIZE[1], 4 * SIZE[0]), np.uint8), rings, 1)[2::4, 2::4] > 0


def test_an_outline_lies_just_outside_the_object_in_the_photos_own_pixels():
    (outline,) = found((logits((100, 50, 400, 300)), 0.9), point=(1200, 800), size=(4096, 2048))
    assert [bounds(ring) for ring in outline] == [(392, 192, 1608, 1208)]


def test_an_outline_reaches_the_photos_edges_and_no_further():
    (outline,) = found((logits((0, 0, *SIZE)), 0.9), size=(3001, 1501))
    assert sorted(outline[0]) == [(0, 0), (0, 1501), (3001, 0), (3001, 1501)]


def test_specks_and_pinholes_go_and_real_parts_and_holes_stay():
    body, part, speck = (100, 100, 400, 400), (600, 100, 700, 200), (800, 400, 810, 410)
    hole, pinhole = (150, 250, 250, 350), (320, 120, 335, 135)
    (outline,) = found((logits(body, part, speck, holes=(hole, pinhole)), 0.9))
    inside, expected = filled(outline), logits(body, part, holes=[hole]) > 0
    assert len(outline) == 3
    assert inside[expected].all()
    assert (inside & ~expected).sum() < 0.06 * expected.sum()


def test_a_speck_that_was_clicked_stays():
    (outline,) = found((logits((500, 0, 900, 400), (296, 196, 304, 204)), 0.9))
    assert filled(outline)[200, 300]


def test_the_largest_sure_mask_comes_first_and_one_that_repeats_another_is_dropped():
    label, bottle = logits((280, 180, 320, 220)), logits((250, 100, 350, 300))
    vague, again = logits((100, 50, 600, 400), firm=0.5), logits((250, 100, 350, 298))
    everything, elsewhere = logits((0, 0, *SIZE)), logits((700, 0, 1000, 500))
    scored = (everything, 1), (vague, 0.99), (label, 0.98), (again, 0.95), (bottle, 0.85)
    lefts = [bounds(outline[0])[0] for outline in found(*scored, (logits(), 1))]
    assert lefts == [248, 278, 98, 0]
    assert bounds(found((elsewhere, 1), (label, 0.5))[0][0])[0] == 278


@pytest.mark.parametrize("seed", range(3))
def test_a_ragged_shape_is_covered_with_a_limited_number_of_points(seed):
    noise = np.random.default_rng(seed).normal(-1, 10, (48, 96)).astype(np.float32)
    guess = outlines.guess(noise, 0.9, (300, 200), SIZE)
    (outline,) = outlines.candidates([guess], SIZE)
    assert 500 < sum(map(len, outline)) <= outlines.MAX_POINTS
    assert filled(outline)[guess.mask].all()


def test_a_white_shape_on_transparency_is_visible_to_the_model(tmp_path):
    image = Image.new("RGBA", (2048, 100), (255, 255, 255, 0))
    image.paste("white", (0, 0, 1000, 100))
    image.save(tmp_path / "shape.png")
    seen, size = outlines.reduced(tmp_path / "shape.png")
    assert (seen.size, size) == ((1024, 50), (2048, 100))
    assert seen.convert("L").getextrema() == (0, 255)
