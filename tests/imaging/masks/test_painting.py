import io

import numpy as np
import pytest
from PIL import Image
from pydantic import TypeAdapter

from shardstudio.errors import BadInput
from shardstudio.imaging.masks import inpainting, painting
from shardstudio.requests.tasks import InpaintRequest

SHAPE = 200, 120


def painted(*strokes, shape=SHAPE, files=None):
    return painting.Painting(
        shape, TypeAdapter(list[painting.Stroke]).validate_python(strokes), files
    )


def mask_of(*strokes, **options):
    return painting.mask_of(painted(*strokes, **options)) > 0


def rectangle(*corners, erase=False):
    return {"tool": "rectangle", "points": [corners[:2], corners[2:]], "erase": erase}


def box_of(mask):
    return Image.fromarray(mask).getbbox()


@pytest.mark.parametrize(
    ("corners", "box"),
    [
        ((10.4, 20.6, 30, 40), (10, 21, 30, 40)),
        ((30, 20, 10, 40), (10, 20, 30, 40)),
        ((-50, -50, 500, 10), (0, 0, 200, 10)),
        ((-50, -50, -10, -10), None),
    ],
)
def test_a_rectangle_covers_whole_pixels_between_any_two_corners(corners, box):
    assert box_of(mask_of(rectangle(*corners))) == box


@pytest.mark.parametrize("size", [1, 2, 3, 8, 15, 60])
@pytest.mark.parametrize("points", [[(100.5, 60.5)], [(50.5, 40.5), (150.5, 80.5)]])
def test_a_brush_covers_what_is_within_its_radius(size, points):
    mask = mask_of({"tool": "brush", "points": points, "size": size})
    start, along = np.array(points[0]), np.subtract(points[-1], points[0])
    centres = np.stack(np.mgrid[:120, :200][::-1], axis=-1) + 0.5 - start
    share = (centres @ along / max(along @ along, 1)).clip(0, 1)
    distance = np.linalg.norm(centres - share[..., None] * along, axis=-1)
    assert mask[distance <= max(0, size / 2 - 1)].all()
    assert not mask[distance > size / 2 + 1].any()


def test_strokes_apply_in_order_and_a_ring_inside_another_is_a_hole(tmp_path):
    rings = [[(a, a), (b, a), (b, b), (a, b)] for a, b in ((10, 110), (40, 80))]
    Image.new("L", (100, 60), 255).save(tmp_path / "all.png")
    everything = {"tool": "file", "digest": "d", "name": "all.png"}
    files = {"d": tmp_path / "all.png"}
    assert mask_of(everything, rectangle(0, 0, 100, 120, erase=True), files=files).mean() == 0.5
    mask = mask_of(everything, {"tool": "clear"}, {"tool": "shape", "rings": rings}, files={})
    assert (mask[20, 20], mask[60, 60], mask[60, 150]) == (True, False, False)


@pytest.mark.parametrize("seed", range(12))
def test_the_overlay_is_the_blend_and_the_region_of_the_job(seed, tmp_path):
    random = np.random.default_rng(seed)
    points = random.uniform(0, 120, (3, 2)).tolist()
    strokes = painted({"tool": "brush", "points": points, "size": 9})
    painting.write_mask(strokes, tmp_path / "mask.png")
    request = InpaintRequest(
        image=Image.new("RGB", SHAPE),
        mask=tmp_path / "mask.png",
        invert=seed % 3 == 0,
        whole=seed % 4 == 0,
        grow=random.integers(9),
        feather=random.integers(9),
        outpaint=(random.integers(3, size=4) * 8 * (seed % 2)).tolist(),
    )
    job, shown = inpainting.canvas(request, 64, 8), painting.overlay(strokes, request, 64, 8)
    offset = np.array(request.outpaint[:2] * 2)
    blend = Image.new("L", job.picture.rgb.size)
    alpha = Image.open(io.BytesIO(shown.png)).convert("RGBA").getchannel("A")
    blend.paste(alpha, tuple(shown.extent + offset))
    assert np.array_equal(blend, job.blend)
    assert (tuple(shown.region + offset), shown.size) == (job.box, job.size)


@pytest.mark.parametrize(
    "stroke",
    [
        {"tool": "brush", "points": [(0, 0), (9000, 9000)] * 500, "size": 4000},
        {"tool": "shape", "rings": [[(0, -1e6), (1, 1e6)] * 500]},
    ],
)
def test_a_painting_that_would_take_minutes_is_refused(stroke):
    with pytest.raises(BadInput, match="too many large strokes"):
        mask_of(stroke, shape=(10_000, 10_000))
