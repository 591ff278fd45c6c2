"""An upscaling model: its files, which run no code, and its patches."""

import functools
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from shardstudio.checkpoints.library import Library
from shardstudio.errors import ModelError
from shardstudio.events import Failed
from shardstudio.planning import assumed
from shardstudio.runtime import upscalers
from shardstudio.settings import Settings
from tests import jobs, tiny
from tests.engine.test_pictures import pids
from tests.engine.test_upscaling import upscale

PICTURE = tiny.picture(40, 30)


class Payload:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


def whole(model, picture):
    values = torch.tensor(np.asarray(picture)).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        large = (255 * model(values).clamp(0, 1)).round().byte()
    return Image.fromarray(large[0].permute(1, 2, 0).numpy())


@pytest.mark.parametrize("form", ["zip", "legacy", "ema", "half", "safetensors"])
def test_each_kind_of_file_gives_the_models_own_picture(tmp_path, form):
    model, file = (
        tiny.esrgan(),
        tmp_path / f"4x.{'safetensors' if form == 'safetensors' else 'pth'}",
    )
    weights = (model.half() if form == "half" else model).state_dict()
    if form == "safetensors":
        save_file(weights, file)
    else:
        saved = {"params_ema": weights} if form == "ema" else weights
        torch.save(saved, file, _use_new_zipfile_serialization=form != "legacy")
    made = upscalers.enlarged(upscalers.load_upscaler(file), PICTURE, (160, 120), print)
    assert np.array_equal(made, whole(model.float(), PICTURE)) and np.std(made) > 10
    assert "torchvision.transforms.functional" not in sys.modules


@pytest.mark.parametrize("scale", [4, 2, 1.37])
def test_patches_give_what_the_whole_picture_would(tmp_path, monkeypatch, scale):
    monkeypatch.setattr(upscalers, "_PATCH_SIDE", 32)
    picture, model, reports = tiny.picture(70, 50), tiny.esrgan(tmp_path / "4x.pth"), []
    size, loaded = (
        (round(70 * scale), round(50 * scale)),
        upscalers.load_upscaler(tmp_path / "4x.pth"),
    )
    made = upscalers.enlarged(loaded, picture, size, lambda *counts: reports.append(counts))
    expected = whole(model, picture).resize(size, Image.Resampling.LANCZOS)
    assert jobs.difference(jobs.pixels(made), jobs.pixels(expected)) <= 2 and len(reports) == 6


@pytest.mark.filterwarnings("ignore")
def test_a_file_runs_no_code_and_a_bad_one_gets_its_true_cause(tmp_path):
    def refusal(write):
        write(file := tmp_path / "4x.pth")
        with pytest.raises(ModelError) as caught:
            upscalers.load_upscaler(file)
        return str(caught.value)

    weights, mark = tiny.esrgan(tmp_path / "whole.pth").state_dict(), tmp_path / "ran"
    for is_zip in (True, False):
        options = {"_use_new_zipfile_serialization": is_zip}
        poisoned = weights | {"x": Payload(mark)}
        assert "holds code" in refusal(functools.partial(torch.save, poisoned, **options))
    assert "holds code" in refusal(torch.jit.script(torch.nn.Conv2d(3, 3, 1)).save)
    assert not mark.exists()
    for content in ((tmp_path / "whole.pth").read_bytes()[:2000], b"", b"<html>Not found</html>"):
        assert "damaged" in refusal(functools.partial(Path.write_bytes, data=content))
    assert "no upscaler" in refusal(functools.partial(torch.save, {"a": torch.ones(1)}))
    assert "RGB" in refusal(functools.partial(tiny.esrgan, channels=1))


def test_upscalers_are_told_by_their_folders(tmp_path):
    root = tmp_path / "DAT/models"
    names = (
        "upscale_models/new/a.pth",
        "ESRGAN/b.pt",
        "embeddings/c.pt",
        "latent_upscale_models/d.pth",
    )
    for name in names:
        tiny.esrgan(root / name)

    def listed(folder):
        return {c.name for c in Library(Settings(models_dir=folder)).of_kind("upscaler")}

    assert listed(root) == set(names[:2]) and listed(root / "upscale_models") == {"new/a.pth"}


def test_it_runs_on_a_gpu_beside_the_loaded_model_or_else_in_its_place(engines, models, tmp_path):
    model = tiny.esrgan(file := tmp_path / "4x.pth")
    request = upscale(image=PICTURE, upscaler=str(file), scale=4, strength=0)
    engine = engines(1, host=assumed([12 * 2**20], "vgpu"))
    jobs.pictures(engine.submit(jobs.flux(controls=())))
    workers = pids(engine)
    (made,) = jobs.pictures(engine.submit(request))
    assert (
        jobs.difference(made, jobs.pixels(whole(model, PICTURE))) <= 1 and pids(engine) == workers
    )
    ending = jobs.ending(engine.submit(replace(request, image=tiny.picture(192, 192))))
    assert isinstance(ending, Failed) and "ran out of memory for 4x.pth" in ending.message
    assert not pids(engine)
