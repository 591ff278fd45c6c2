import json
from pathlib import Path

import pytest
from PIL import Image

from shardstudio.errors import BadInput
from shardstudio.events import Saved
from shardstudio.imaging.io.writing import write_png
from shardstudio.imaging.metadata import png_record
from shardstudio.requests.tasks import Lora
from tests import jobs

STORED = Path(__file__).parent / "stored"
PROMPT = '<b>ünï "猫"</b>, Steps: 1\nsecond line'


def saved(engine, request):
    return next(event.path for event in engine.submit(request).events() if isinstance(event, Saved))


def test_a_png_holds_its_settings_and_no_local_path(engines, models):
    lora = Lora(str(models / "flux-lora-1.safetensors"), 0.5)
    request = jobs.flux(prompts=(PROMPT,), model=str(models / "flux"), loras=(lora,), seed=5)
    path = saved(
        engines(settings={"models_dir": None}),
        jobs.flux(
            **vars(request) | {"controls": (jobs.control(controlnet=str(models / "plain")),)}
        ),
    )
    record = png_record.read_record(path)
    assert (record["prompt"], record["model"], record["seed"], record["size"]) == (
        PROMPT,
        "flux",
        5,
        [32, 32],
    )
    assert record["loras"] == [{"name": "flux-lora-1.safetensors", "weight": 0.5}]
    with Image.open(path) as image:
        assert image.info["parameters"].startswith(f"{PROMPT} <lora:flux-lora-1:0.5>\nSteps: 2, ")
        assert ", CFG scale: 1, Distilled CFG Scale: " in image.info["parameters"]
        assert models.name not in json.dumps(image.info)


def test_settings_can_be_left_out(engines):
    with Image.open(
        path := saved(engines(settings={"no_metadata": True}), jobs.inpaint())
    ) as image:
        assert image.info == {}
    with pytest.raises(BadInput, match="holds no Shard Studio settings"):
        png_record.read_record(path)


def test_version_1_files_open_whole():
    """These files stay as they are: every later version must read them."""
    flux, inpaint = (
        png_record.read_record(STORED / f"{kind}-v1.png") for kind in ("flux", "inpaint")
    )
    assert (flux["prompt"], flux["seed"], flux["steps"]) == ("a green star on black", 11, 5)
    assert [(c["preprocess"], c["scale"]) for c in flux["controls"]] == [
        ("canny", 0.7),
        ("gray", 0.1),
    ]
    assert (inpaint["grow"], inpaint["sampler"], inpaint["outpaint"]) == (2, "ddim", [0, 0, 8, 0])


def test_a_newer_version_is_refused_and_no_file_is_replaced(tmp_path, monkeypatch):
    record, image = png_record.read_record(STORED / "flux-v1.png"), Image.new("RGB", (1, 1))
    paths = [write_png(image, tmp_path / "a.png", record | {"version": v}) for v in (1, 2)]
    assert sorted(tmp_path.iterdir()) == sorted(set(paths))
    assert png_record.read_record(paths[0]) == record
    with pytest.raises(BadInput, match="newer Shard Studio"):
        png_record.read_record(paths[1])
