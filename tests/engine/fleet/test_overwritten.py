"""A model's file that is written again, at the same size and with its old date, is read again."""

import contextlib
import os
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from shardstudio.checkpoints import Selection, resolve
from shardstudio.checkpoints.hub.sources import local_versions
from shardstudio.engine.fleet.deployment import Deployment
from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.engine.helpers.small_models import Selector
from shardstudio.events import Failed
from shardstudio.requests.tasks import Lora
from shardstudio.settings import Settings
from tests import jobs, tiny
from tests.engine.test_pictures import pids

WEIGHTS = "diffusion_pytorch_model.safetensors"


def overwrite(path, in_place=True):
    """As `cp -p` or rsync would. Returns the new tensors."""
    generator, before = torch.Generator().manual_seed(path.stat().st_ctime_ns), path.stat()
    tensors = {
        k: v + 0.05 * torch.randn(v.shape, generator=generator)
        for k, v in load_file(path, backend="pread").items()
    }
    save_file(tensors, draft := path.with_name("draft"), {"format": "pt"})
    assert draft.stat().st_size == before.st_size
    if in_place:
        with path.open("r+b") as file:
            file.write(draft.read_bytes())
        draft.unlink()
    else:
        draft.replace(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return tensors


@pytest.fixture
def own(models, tmp_path):
    for name in ("flux", "plain", "vae"):
        shutil.copytree(models / name, tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "in_place", [pytest.param(True, marks=pytest.mark.posix), False], ids=["in place", "by rename"]
)
def test_a_stack_differs_once_any_of_its_files_is_overwritten(own, in_place):
    selection = Selection(str(own / "flux"), (str(own / "plain"),), str(own / "vae" / WEIGHTS))
    files = [*own.glob("flux/t*/*.safetensors"), own / "plain" / WEIGHTS, own / "vae" / WEIGHTS]
    assert len(files) > 5
    for file in files:
        loaded, versions = resolve(selection), local_versions(str(file.parent))
        assert loaded.covers(resolve(selection))
        assert not any(part.is_rewritten for part in loaded.parts)
        overwrite(file, in_place)
        assert not loaded.covers(resolve(selection)), file
        assert sum(part.is_rewritten for part in loaded.parts) == 1
        assert local_versions(str(file.parent)) != versions


def test_a_trainers_log_beside_the_weights_unloads_nothing(own):
    loaded = resolve(selection := Selection(str(own / "flux")))
    (own / "flux/train.log").write_text("step 1")
    assert loaded.covers(resolve(selection))


@pytest.mark.posix  # Windows does not say when a file with its old date was changed
def test_the_next_picture_has_the_new_weights(engines, own, monkeypatch):
    engine, pipe, file = engines(), tiny.flux(), own / "plain" / WEIGHTS
    request = jobs.flux(controls=(jobs.control(controlnet=str(file.parent)),))
    (before,) = jobs.pictures(engine.submit(request))
    pipe.controlnet.load_state_dict(overwrite(file))
    (after,) = jobs.pictures(engine.submit(request))
    assert jobs.difference(after, jobs.stock(pipe)) <= 1 < jobs.difference(after, before)

    check, writes = Deployment.check_files, [True]

    def overwritten_while_drawing(deployment):
        if writes and writes.pop():
            pipe.controlnet.load_state_dict(overwrite(file))
        check(deployment)

    monkeypatch.setattr(Deployment, "check_files", overwritten_while_drawing)
    (again,) = jobs.pictures(job := engine.submit(request))
    assert jobs.difference(again, jobs.stock(pipe)) <= 1 < jobs.difference(again, after)
    assert "plain was overwritten. The remaining pictures use the new file." in job.notices
    writes += [True, True]
    ending = jobs.ending(engine.submit(request))
    assert isinstance(ending, Failed)
    assert "plain keeps changing" in ending.message


def test_a_click_is_answered_by_the_new_weights(tmp_path):
    tiny.picture(96, 48).save(photo := tmp_path / "photo.png")
    settings = Settings(select_model=str(tiny.sam(tmp_path / "sam")))
    with (
        contextlib.closing(PicturePool()) as pool,
        contextlib.closing(Selector(settings, pool)) as selector,
    ):
        before = selector.select(photo, (40.0, 20.0))
        assert selector.select(photo, (40.0, 20.0)) == before
        overwrite(tmp_path / "sam/model.safetensors", in_place=False)
        assert selector.select(photo, (40.0, 20.0)) != before


def test_no_file_stays_open_while_its_weights_are_on_the_cards(engines, own, models):
    """Windows would refuse a trainer's new file."""
    engine, lora = engines(), shutil.copy(models / "flux-lora-1.safetensors", own)
    controls = (jobs.control(controlnet=str(own / "plain")),)
    jobs.pictures(
        engine.submit(jobs.flux(model=str(own / "flux"), controls=controls, loras=(Lora(lora),)))
    )
    users = [psutil.Process(), *map(psutil.Process, pids(engine))]
    held = [file.path for user in users for file in (*user.memory_maps(), *user.open_files())]
    assert len(users) == 2
    assert [path for path in held if path.startswith(str(own)) and "safetensors" in path] == []
