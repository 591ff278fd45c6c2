"""Where tiles lie, and that they join without a seam."""

import itertools
import tracemalloc
import weakref

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from benchmarks import tile_seams
from shardstudio.imaging import tiles
from shardstudio.imaging.io.reading import Picture, read_picture
from shardstudio.imaging.tiles import TileFolder
from shardstudio.requests.tiling import Tiling
from shardstudio.settings import ASSETS
from tests import jobs, tiny

SIDES = st.integers(1, 8192)


@settings(max_examples=100)
@given(SIDES, SIDES, st.sampled_from([(1024, 16), (1328, 16), (1024, 8), (64, 8)]), st.booleans())
def test_tiles_cover_the_picture_and_overlap(width, height, model, is_given):
    (side, multiple), size = model, (width, height)
    if is_given:
        tiling = Tiling.of_tiles(size, (side, side // 2 // multiple * multiple), multiple)
    else:
        tiling = Tiling.for_model(size, side, multiple)
    for axis, tile in enumerate(tiling.tile):
        starts = tiling.starts(axis)
        assert not tile % multiple and tile < side * 1.125 + multiple
        assert starts[0] == 0 and starts[-1] + tile == max(size[axis], tile)
        assert all(0 < b - a <= tile - tiling.overlap for a, b in itertools.pairwise(starts))


def test_the_usual_sizes_take_the_fewest_tiles():
    counts = [Tiling.for_model((n, n), 1024, 16).count for n in (1024, 2048, 4096, 8192)]
    assert counts == [1, 4, 16, 64]


def test_untouched_tiles_join_to_the_picture_and_shifted_tones_are_taken_back(tmp_path):
    picture = tiny.picture(200, 150).point(lambda level: 64 + level // 2)
    folder = TileFolder(tmp_path, Tiling.for_model(picture.size, 64, 8))
    folder.cut(picture)
    assert np.array_equal(folder.joined(), picture)
    for number in range(folder.tiling.count):
        shifted = jobs.pixels(folder.read(number)) + np.array([20, -30, 5 * number])
        folder.replace(number, Image.fromarray(shifted.astype(np.uint8)))
    assert np.array_equal(folder.joined(), picture)


def test_no_edge_is_left_even_where_four_tiles_meet():
    tiling = Tiling.of_tiles((900, 900), (512, 512))
    made = tiles.joined(tiling, lambda n: Image.new("RGB", tiling.tile, ("black", "white")[n == 0]))
    steepest = max(np.abs(np.diff(jobs.pixels(made), axis=axis)).max() for axis in (0, 1))
    assert (made.getpixel((0, 0)), made.getpixel((899, 0))) == ((255,) * 3, (0,) * 3)
    assert steepest <= 1.5 * 255 / tiling.overlap + 1


def test_no_seam_shows_on_the_demo_model_where_a_hard_join_has_one():
    picture = read_picture(ASSETS / "examples/shapes.png").flattened()
    ours, hard = tile_seams.measure(tile_seams.demo_pipeline(), picture, 0.5)
    assert ours.where_tiles_meet < 1.5 * ours.elsewhere
    assert hard.where_tiles_meet > 10 * ours.where_tiles_meet


def test_joining_holds_the_result_and_one_row():
    tiling, alive, most = Tiling.for_model((1024, 1024), 64, 8), weakref.WeakValueDictionary(), []

    def tile(number):
        most.append(len(alive))
        alive[number] = made = Image.new("RGB", tiling.tile)
        return made

    tracemalloc.start()
    tiles.joined(tiling, tile)
    _, arrays_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(most) == 256 and max(most) <= 2 and arrays_bytes < 1024 * 1024 // 4


def test_what_transparency_hides_does_not_fringe_the_outline():
    rgb = Image.composite(*(Image.new("RGB", (32, 32), c) for c in ("red", "lime")), tiny.mask())
    assert tiles.colours_of(Picture(rgb, tiny.mask())).getcolors() == [(32 * 32, (255, 0, 0))]
