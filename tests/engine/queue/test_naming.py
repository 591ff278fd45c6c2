"""The names of a job's files, and going on with a folder."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from shardstudio.engine.queue.naming import Names
from shardstudio.errors import BadInput
from shardstudio.imaging.metadata.photo_details import read_details
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.requests.batches import Batch, Sweep
from shardstudio.requests.output import Output
from shardstudio.requests.tasks import DrawRequest
from shardstudio.requests.upscale import UpscaleRequest
from tests import tiny
from tests.imaging import photos


def names(batch, **output):
    own = Names(batch, "sdxl", Output(**output), when=1e9)
    return [own[number].name for number in range(batch.pictures + batch.grids)]


def of_files(*files, **options):
    request = UpscaleRequest(image=Path(files[0]), seed=7, **options)
    return Batch(request, tuple({"image": Path(file)} for file in files))


@settings(max_examples=60)
@given(st.text(st.characters(codec="utf-8"), max_size=300))
@example("../../etc/passwd")
@example("..")
@example(r"C:\Windows\{seed}")
@example("NUL")
@example("猫" * 300)
@example("a\x1b[2J\n.")
def test_a_name_is_one_plain_file_whatever_the_prompt_holds(prompt):
    (name,) = names(Batch(DrawRequest(prompts=(prompt,))), name="{prompt}{prompt}{prompt}{prompt}")
    assert PurePosixPath(name).name == PureWindowsPath(name).name == name
    assert not re.search(r'^\.|[\0-\x1f<>:"|?*]|^NUL\.', name)
    assert len(name.encode()) <= 255 - len("-01234567")


def test_the_fields_and_pictures_that_would_share_a_name():
    options = {"prompts": ("a  cat <lora:x:1>",), "model": "/m/Juggernaut.v9.safetensors"}
    template = "{stem} {number} {seed} {prompt} {model} {task}"
    assert names(of_files("a.b.jpg", **options), name=template) == [
        "a.b 000 7 a cat Juggernaut.v9 sdxl.png"
    ]
    batch = of_files("a.jpg", "A.png", "a-2.png")
    assert names(batch, name="{stem}", format="JPG") == ["a.jpg", "A-2.jpg", "a-2-2.jpg"]
    assert names(of_files("20261225-071500.jpg"), name="{stem}") == ["20261225-071500.png"]
    after_delete = Names(of_files("a.jpg", count=3), "sdxl", Output(name="{stem}"), deleted={0})
    assert after_delete[2].name == "a-3.png"
    swept = replace(of_files("a.jpg"), sweeps=(Sweep("scale", (1, 2)),))
    assert names(swept, name="{stem}") == ["a.png", "a-2.png", "a-grid.png"]
    assert names(swept) == ["a-sdxl-000-7.png", "a-sdxl-001-7.png", "a-sdxl-grid.png"]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ({"name": "../{stem}"}, "has a slash"),
        ({"name": "{stem.__class__}"}, "is unknown. Use any of {stem}"),
        ({"name": "{seed:>999999999}"}, "a form for {seed}"),
        ({"name": "{stem"}, "lone brace"),
        ({"name": "{stem}.jpg"}, "comes from the format"),
        ({"quality": 80}, "A PNG is lossless"),
        ({"format": "tiff"}, "one of png, jpeg, webp, same"),
    ],
)
def test_a_wrong_choice_is_refused_with_its_remedy(output, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        Output(**output)


def test_a_folder_goes_on_and_no_file_is_ever_replaced(cli, tmp_path):
    shoot, out = tmp_path / "shoot", tmp_path / "out"
    photos.save(shoot / "SKU-1.JPEG", tiny.picture(32, 16), exif=photos.exif(orientation=6))
    photos.save(shoot / "SKU-2.jpg", format="WEBP")  # as a browser saved it
    photos.save(shoot / "SKU-3.tif", format="TIFF")
    start = "generate", "upscale", "--virtual-gpus", 1, "--strength", 0, "--image", shoot

    def run(*more, to=out):
        code, output, errors = cli(*start, "--out", to, "--format", "same", *more)
        return code, sorted(Path(line).name for line in output.splitlines()), errors

    code, made, errors = run("--name", "'{stem}'")
    assert (code, made) == (0, ["SKU-1.JPEG", "SKU-2.webp", "SKU-3.png"]) and "TIFF" in errors
    with Image.open(first := out / made[0]) as image:
        assert (image.format, image.size, image.info["dpi"]) == ("JPEG", (32, 64), (300, 300))
    assert read_details(first).texts == photos.TEXTS and not photos.has_location(first)
    assert read_record(first)["scale"] == 2

    (out / "SKU-2.webp").unlink()
    before = {path: path.read_bytes() for path in (*shoot.iterdir(), *out.iterdir())}
    code, made, errors = run("--name", "{stem}", "--skip-existing")
    assert (code, made, "2 of 3 pictures" in errors) == (0, ["SKU-2.webp"], True)
    assert run("--name", "{stem}", "--skip-existing")[:2] == (0, [])
    code, made, errors = run("--name", "{stem}", "--keep-location")
    assert len(set(made) - {path.name for path in before}) == 3 and "is there already" in errors
    assert photos.has_location(out / made[0])
    code, made, errors = run("--name", "{stem}", to=shoot / ".." / "shoot")
    assert (code, made, "which is one of the inputs" in errors) == (2, [], True)
    assert "a number that moves" in run("--skip-existing", "--seed", 1)[2]
    assert "a random seed" in run("--skip-existing", "--name", "{stem}{seed}")[2]
    assert "the folder of the inputs" in run("--skip-existing", "--name", "{stem}-x", to=shoot)[2]
    photos.save(shoot / "SKU-3.png")
    assert "would both give 'SKU-3.png'" in run("--skip-existing", "--name", "{stem}")[2]
    assert "have the time" in run("--skip-existing", "--name", "{stem}{time}")[2]
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_grid_has_the_pictures_that_were_skipped(cli, tmp_path):
    flags = "--image", photos.save(tmp_path / "a.png"), "--strength", 0, "--sweep", "scale=1,2"
    flags += "--virtual-gpus", 1, "--out", tmp_path / "out", "--name", "b", "--skip-existing"
    assert cli("generate", "upscale", *flags, "--format", "jpeg")[0] == 0
    grid = tmp_path / "out/b-grid.jpg"
    assert read_record(grid)["sweep"]["settings"] == [{"name": "scale", "values": [1, 2]}]
    with Image.open(grid) as image:
        pixels = image.tobytes()
    grid.unlink()
    (tmp_path / "out/b-2.jpg").unlink()
    assert cli("generate", "upscale", *flags, "--format", "jpeg")[0] == 0
    with Image.open(grid) as image:
        assert image.tobytes() == pixels
