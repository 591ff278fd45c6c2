"""What changes a picture belongs to its job."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardstudio.engine.intake import job_settings
from shardstudio.errors import BadInput
from shardstudio.events import Failed
from shardstudio.imaging.io.writing import write_png
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records import request_records
from shardstudio.planning import named_host
from shardstudio.requests.batches import Batch
from shardstudio.requests.rendering import Rendering
from shardstudio.settings import Hardware, sources
from shardstudio.store import OWNER, Store
from shardstudio.store.jobs import Result
from tests import jobs, tiny
from tests.jobs import difference, pictures, pixels, wait_until

OWN = {"fp8": True, "block_cache": 0.5, "dtype": "bfloat16"}


def settings_of(job):
    wait_until(lambda: job.known_needs)
    return {name: getattr(job.hardware, name) for name in OWN}


@pytest.fixture
def start(engines, tmp_path):
    """Starts a paused server on one folder, and stops the one before."""
    started = []

    def restart(**options):
        if started:
            started.pop().close()
        started.append(engines(store=Store.open(tmp_path / "data"), **options))
        started[0].pause(True)
        return started[0]

    return restart


@pytest.mark.parametrize("int8", [False, True])
def test_a_restart_and_from_give_the_picture_of_the_jobs_own_settings(
    start, cli, models, tmp_path, int8
):
    request = jobs.flux(controls=(), steps=4)
    start(cards=1, int8=int8, **OWN).submit(request)
    engine = start(cards=1, int8=not int8)
    [resumed], plain = engine.jobs(), engine.submit(request)
    engine.pause(False)
    [made] = pictures(resumed)
    assert difference(made, *pictures(plain)) > 1
    assert f"int8 {'on' if int8 else 'off'}, fp8 on, first-block caching 0.5" in resumed.notices[0]
    png = tmp_path / "data" / engine.store.jobs.results(resumed.id)[0].name
    assert request_records.rendering_of(read_record(png)) == Rendering(**OWN, int8=int8)

    flags = "--models-dir", models, "--virtual-gpus", 1, "--out", tmp_path / "out"
    again = Path(cli("generate", "flux", "--from", png, *flags)[1].strip())
    assert difference(pixels(again), made) == 0


def test_a_flag_wins_over_the_picture_and_the_picture_over_the_config_file(tmp_path):
    from shardstudio.cli.repeating import rendering_from

    run = {"fp8": True, "block_cache": 0.5, "dtypes": {"unet": "float16"}}
    record = read_record(Path(__file__).parents[2] / "released/inpaint.png") | {"run": run}
    png = write_png(tiny.picture(), tmp_path / "a.png", record)
    (config := tmp_path / "config.toml").write_text("fp8 = false")
    chosen = sources.load({"block_cache": "0", "config": str(config)}, {})
    assert rendering_from(png, chosen) == Rendering("float16", fp8=True, int8=False)


def test_a_job_keeps_its_settings_but_takes_the_new_starts_cards(start):
    first = start(**OWN)
    waiting, cancelled, failed = (first.submit(jobs.flux()) for _ in range(3))
    first.cancel(cancelled)
    first._scheduler.decide(failed, Failed("It does not fit."))
    engine = start(gpus=(1,), dtype="float16")
    assert settings_of(engine.find(waiting.id)) == OWN
    assert engine.find(waiting.id).hardware.gpus == (1,)
    assert settings_of(engine.retry(cancelled.id, OWNER)) == OWN
    assert settings_of(engine.retry(failed.id, OWNER)) == OWN


def test_a_strategy_that_refuses_a_jobs_settings_gives_way(start):
    start(block_cache=0.5).submit(jobs.flux())
    engine = start(strategy="tensor")
    [job] = engine.jobs()
    assert (settings_of(job)["block_cache"], job.hardware.strategy) == (0.5, "auto")
    assert engine.submit(jobs.flux()).hardware == engine.hardware


def test_a_job_of_the_release_goes_on_as_its_pictures_were_made(start, tmp_path):
    engine = start()
    job, fresh = engine.submit(jobs.flux(count=2)), engine.submit(jobs.flux())
    run = {"fp8": True, "block_cache": 0.5, "dtypes": {"transformer": "bfloat16"}}
    record = read_record(Path(__file__).parents[2] / "released/flux.png") | {"run": run}
    write_png(tiny.picture(), tmp_path / "data/first.png", record)
    engine.store.jobs.add_result(job.id, Result(0, "first.png", 0))
    for job_id, text in engine.store._database.run("SELECT id, spec FROM jobs"):
        old = {k: v for k, v in json.loads(text).items() if k not in ("rendering", "parts")}
        engine.store._database.run("UPDATE jobs SET spec = ? WHERE id = ?", json.dumps(old), job_id)
    for block_cache in (0.2, 0.9):  # without a picture, it keeps those of its first start
        engine = start(block_cache=block_cache)
        assert settings_of(engine.find(job.id)) == OWN
        assert settings_of(engine.find(fresh.id))["block_cache"] == 0.2


def test_a_job_keeps_its_depth_model(start, monkeypatch):
    from shardstudio.engine.helpers import Helper

    asked = []

    def started(self, setup, *task):
        asked.append(setup.model)
        if len(asked) > 1:
            raise BadInput("That is enough.")

    monkeypatch.setattr(Helper, "call", started)
    request = jobs.flux(controls=(jobs.control(preprocess="depth"),))
    start(settings={"depth_model": "first/depth"}).submit(request)
    engine = start(settings={"depth_model": "second/depth"})
    [job] = engine.jobs()
    engine.pause(False)
    assert (jobs.ending(job).message, asked) == ("That is enough.", ["first/depth"] * 2)
    with pytest.raises(BadInput, match="depth model is not offered"):
        engine.submit(Batch(request, rendering=Rendering(depth_model="any/other")), "visitor")


def test_precision_is_kept_across_cards_or_the_job_says_why_not(engines):
    stack = engines().resolver.choose(jobs.flux(), True).stack
    new, old, auto = named_host("3090"), named_host("t4"), Hardware()
    on_old, _ = job_settings.completed(Rendering(), auto, stack, old)
    assert job_settings.hardware_for(on_old, auto, stack, old) == auto
    assert job_settings.hardware_for(on_old, auto, stack, new).dtype == "float16"
    on_new = replace(on_old, dtype="bfloat16")
    with pytest.raises(BadInput, match="made in bfloat16, which these GPUs lack"):
        job_settings.hardware_for(on_new, auto, stack, old)
    restored, notices = job_settings.completed(on_new, auto, stack, old)
    assert (restored, "lack bfloat16" in notices[0]) == (on_old, True)


def test_a_strangers_record_costs_only_its_wrong_values_and_names_no_path():
    run = {"fp8": "yes", "block_cache": 0.25, "dtypes": [], "depth_model": r"\\host\share\depth"}
    assert request_records.rendering_of({"run": run}) == Rendering(
        block_cache=0.25, depth_model="depth", int8=False
    )
    assert request_records.rendering_of({"run": 3}) == Rendering()
    loras = [{"name": "//host/share/b.safetensors", "weight": 1}]
    request = request_records.request_of(
        {"pipeline": "flux", "model": r"\\host\a\m", "loras": loras}
    )
    assert (request.model, request.loras[0].source) == ("m", "b.safetensors")
    for name in (r"\\?\unc\host\share\m", "//?/unc/host/share/m", r" \\host\share\m"):
        assert request_records.request_of({"pipeline": "flux", "model": name}).model in (None, "m")


def test_restore_keeps_a_part_that_is_not_here_and_the_job_is_refused(engines):
    from shardstudio_ui.tabs.filling import Filler

    engine = engines()
    filler = Filler(SimpleNamespace(engine=engine), {}, None, None)
    parts = {"vae": "vae/gone.safetensors", "text_encoder": "//host/share/clip.safetensors"}
    values = filler._servers_settings({"run": {"parts": parts}}, jobs.flux(), owner=True)
    assert values["text_encoder"] == "clip.safetensors"
    with pytest.raises(BadInput, match=r"gone\.safetensors"):
        engine.submit(jobs.flux(vae=values["vae"]))
