"""Krea 2, Qwen-Image and Z-Image, from the command line to the PNG and back."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shardstudio.families import family_of
from shardstudio.imaging.io import views
from shardstudio.imaging.metadata.png_record import read_record
from tests import tiny
from tests.jobs import difference, pixels

SMALL = "--size", "64x64", "--steps", 2, "--seed", 1, "--prompt", "a cat"


@pytest.fixture
def generate(cli, models, tmp_path):
    def run(*arguments):
        places = "--virtual-gpus", 1, "--models-dir", models, "--out", tmp_path / "out"
        code, output, errors = cli("generate", *arguments, *places)
        assert code == 0, errors
        return [Path(line) for line in output.splitlines()], errors

    return run


@pytest.mark.parametrize(
    ("command", "kind"), [("krea", "krea"), ("qwen", "qwen-2.1"), ("z-image", "z-image")]
)
def test_a_family_is_a_command_and_a_plan_names_its_terms_once(cli, command, kind):
    code, output, errors = cli("plan", command, "--assume-gpus", "3090", "--json")
    assert code == 0 and json.loads(output)["fits"]
    terms = family_of(kind).terms
    assert [line for line in errors.splitlines() if "licence" in line] == (
        [f"note: {terms}"] if terms else []
    )


@pytest.mark.parametrize("arguments", ["z-image", "qwen", "edit --model qwen-image-2.1-turbo"])
def test_float16_is_refused_before_anything_is_fetched(cli, hub, tmp_path, arguments):
    flags = "--virtual-gpus", 1, "--dtype", "float16", "--out", tmp_path
    code, _, errors = cli("generate", *arguments.split(), *flags)
    assert code == 2 and "overflows float16" in errors


def test_transparency_goes_in_and_comes_out_and_the_picture_repeats(generate, tmp_path):
    cut_out = tiny.picture().convert("RGBA")
    cut_out.save(tmp_path / "opaque.png")
    cut_out.putalpha(tiny.mask().convert("L"))
    cut_out.save(tmp_path / "cut-out.png")
    Image.alpha_composite(Image.new("RGBA", cut_out.size, "white"), cut_out).save(
        tmp_path / "white.png"
    )
    files = [tmp_path / f"{name}.png" for name in ("cut-out", "opaque", "white")]
    flags = "--model", "qwen21", *SMALL, "--negative-prompt", "dog", "--guidance", 3
    made, errors = generate("edit", *flags, "--image", *files)
    assert errors.count("non-commercial") == 1
    kept, *others = (pixels(path) for path in sorted(made))
    assert kept.shape == (64, 64, 4) and np.ptp(kept[..., 3]) > 50
    assert all(difference(kept, other) > 2 for other in others)

    first = min(made)
    with Image.open(first) as image:
        assert "Negative prompt: dog\nSteps: 2" in image.text["parameters"]
        assert "CFG scale: 3.0, Seed" in image.text["parameters"]
    (tmp_path / "thumbnail.webp").write_bytes(views.thumbnail(first))
    assert (pixels(tmp_path / "thumbnail.webp")[..., 3] == kept[..., 3]).all()

    again, errors = generate("edit", "--from", first, "--image", files[0], "--sweep", "seed=1,2")
    assert difference(pixels(min(again, key=lambda p: read_record(p)["seed"])), kept) == 0
    grid = pixels(next((tmp_path / "out").glob("*grid.png")))
    assert grid[0, 0].tolist() == [255] * 4 and grid[..., 3].min() < 128


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("z-image --preprocess canny --preprocess gray", "takes one control"),
        ("z-image --preprocess canny --strength 0.5", "but not both"),
        ("qwen --model qwen-image --preprocess canny --strength 0.5", "but not both"),
        ("qwen --size 1040x1040", "multiple of 32"),
        ("krea --strength 0.5", "takes no init image"),
    ],
)
def test_what_a_model_cannot_take_is_refused(cli, flags, words):
    code, _, errors = cli("plan", *flags.split(), "--assume-gpus", "3090")
    assert code == 2 and words in errors
