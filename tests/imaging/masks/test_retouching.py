"""Transparency, Remove and colour matching, with the model's answer made by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.imaging.masks.test_inpainting import box_mask, canvas

SIZE, BOX = (96, 96), (32, 32, 64, 64)
MASK = box_mask(SIZE, BOX)
AREA = np.asarray(MASK) > 0
_ROWS, _COLUMNS = np.indices(SIZE)
SLOPES = np.dstack([60 + _ROWS, 60 + _COLUMNS, 200 - _ROWS]).astype(np.uint8)
LAYOUTS = st.fixed_dictionaries(
    {
        "feather": st.sampled_from([0, 6]),
        "outpaint": st.sampled_from([(0, 0, 0, 0), (9, 0, 0, 14)]),
        "size": st.sampled_from([None, (16, 16), (256, 256), (16, 128)]),
        "whole": st.booleans(),
        "match_colours": st.booleans(),
    }
)


def noise(seed, channels=3):
    return np.random.default_rng(seed).integers(0, 256, (*SIZE, channels), dtype=np.uint8)


def gap(one, other):
    return np.abs(np.asarray(one, int) - np.asarray(other)).max()


@settings(max_examples=20)
@given(options=LAYOUTS, remove=st.booleans())
def test_hidden_colours_reach_neither_the_model_nor_the_result(options, remove):
    alpha = noise(0, 1)
    alpha[:, :40] = alpha[48:52, 48:52] = 0  # a cut-out's background and a hole
    alpha[44:56, 44:48] = alpha[44:56, 52:56] = alpha[44:48, 44:56] = alpha[52:56, 44:56] = 255
    seen, results = [], []
    for seed in (1, 2):
        pixels = np.dstack([np.where(alpha == 0, noise(seed), SLOPES), alpha])
        made = canvas(Image.fromarray(pixels), MASK, remove=remove, **options)
        seen.append(made.model_inputs()[0])
        result = np.asarray(made.merged(Image.new("RGB", made.size, "teal")))
        results.append(np.where(result[..., 3:] == 0, 0, result))
    assert gap(*seen) == gap(*results) == 0


def test_paint_is_a_layer_over_what_is_transparent():
    pixels = np.dstack([np.full((*SIZE, 3), (0, 0, 200), np.uint8), np.zeros(SIZE, np.uint8)])
    pixels[:, 48:, 3] = 128
    made = canvas(Image.fromarray(pixels), MASK, feather=1)
    result = np.asarray(made.merged(Image.new("RGB", made.size, (240, 0, 0))))
    assert (result[AREA] == (240, 0, 0, 255)).all()
    assert gap(result[40, 31], (240, 0, 0, 128)) <= 1  # half of the paint, on nothing
    assert gap(result[40, 64], (160, 0, 67, 192)) <= 1  # half of it, on half-opaque blue
    assert np.array_equal(result[made.blend == 0], pixels[made.blend == 0])
    assert "What is painted there is opaque" in made.notices[0]


def test_the_model_sees_a_hole_filled_and_a_cut_out_on_white():
    alpha = np.where(AREA, 0, 255).astype(np.uint8)
    alpha[31, 32:64] = 200  # an eraser's soft rim, which the mask misses
    alpha[:, :8] = 0
    mask = MASK.copy()
    mask.paste(255, (0, 0, 16, 16))
    made = canvas(Image.fromarray(np.dstack([SLOPES, alpha])), mask, native=96)
    seen = np.asarray(made.model_inputs()[0])
    assert gap(seen[AREA], SLOPES[AREA]) <= 8
    assert (seen[:, :8] == 255).all()


@settings(max_examples=20)
@given(options=LAYOUTS, box=st.sampled_from([BOX, (0, 0, 5, 96), (0, 0, 96, 96), (7, 7, 8, 8)]))
def test_no_pixel_of_a_removed_object_reaches_the_model(options, box):
    mask = box_mask(SIZE, box)
    photos = [
        Image.composite(Image.fromarray(noise(n)), Image.fromarray(SLOPES), mask) for n in (1, 2)
    ]
    seen = [canvas(photo, mask, remove=True, **options).model_inputs()[0] for photo in photos]
    assert gap(*seen) == 0


@pytest.mark.parametrize("scale", [1, 13])
def test_remove_continues_the_surroundings_even_if_the_model_sees_none(scale):
    size = 96 * scale, 96 * scale
    ground, mask = Image.fromarray(SLOPES).resize(size), MASK.resize(size, Image.Resampling.NEAREST)
    photo = Image.composite(Image.new("RGB", size, "red"), ground, mask)
    made = canvas(photo, mask, remove=True, context=0)
    seen, covered = made.model_inputs()
    assert np.asarray(covered).all()
    assert gap(made.merged(seen), ground) <= 6
    assert gap(canvas(photo, mask, context=0).model_inputs()[0], (255, 0, 0)) == 0


@pytest.mark.parametrize(
    "drift",
    [
        lambda pixels: pixels + np.array([14, -9, 11]),
        lambda pixels: 0.85 * pixels + 30,
        lambda pixels: pixels + (_COLUMNS[..., None] - 48) * np.array([0.9, 0, -0.9]),
    ],
    ids=["cast", "contrast", "uneven"],
)
@pytest.mark.parametrize("new", [(40, 40, 56, 56), BOX, (40, 40, 56, 70)], ids=str)
def test_matching_takes_out_the_drift_and_keeps_a_new_colour(drift, new):
    squares = np.where((_ROWS // 12 + _COLUMNS // 12) % 2, 35, -25)[..., None]
    photo = Image.fromarray((SLOPES + squares).astype(np.uint8))
    wanted = photo.copy()
    wanted.paste((210, 40, 50), new)
    drawn = Image.fromarray(drift(np.asarray(wanted, float)).round().clip(0, 255).astype(np.uint8))
    wanted = Image.composite(wanted, photo, MASK)
    plain, matched = (
        canvas(photo, MASK, native=96, match_colours=match).merged(drawn) for match in (False, True)
    )
    assert gap(plain, wanted) >= 14
    assert gap(matched, wanted) <= 5
    assert gap(np.asarray(matched)[~AREA], np.asarray(photo)[~AREA]) == 0


def test_matching_without_surroundings_changes_nothing():
    made = canvas(Image.fromarray(SLOPES), Image.new("L", SIZE, 255), 96, match_colours=True)
    assert gap(made.merged(Image.fromarray(noise(0))), noise(0)) == 0
