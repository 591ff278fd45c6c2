"""The app as people start it on Windows, in folders with spaces and accents."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from pathlib import PureWindowsPath

import pytest
from gradio_client import Client, handle_file

from shardstudio import system
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.machine import windows
from shardstudio.settings import ASSETS
from tests.jobs import difference, pixels, wait_until
from tests.ui.serving import ROOT, Server

pytestmark = [pytest.mark.windows, pytest.mark.timeout(900)]
DEMO = "--demo", "--virtual-gpus", "2"
SHAPES, SCENE, MASK = (ASSETS / f"examples/{n}.png" for n in ("shapes", "scene", "scene-mask"))
FLUX = {"prompt": "a red circle", "steps": 4, "api_name": "/flux_controlnet"}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "Zoë's modèles 画像").mkdir()
    return folder


def client_of(server):
    return contextlib.closing(Client(server.address, verbose=False))


def generate(folder, *arguments):
    """The pictures, by the paths that it prints into a pipe."""
    command = [sys.executable, ROOT / "app.py", "generate", *arguments, *DEMO, "--seed", "0"]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return [folder / line for line in done.stdout.splitlines()]


def test_both_main_jobs_then_a_trainers_new_file_then_ctrl_c(folder):
    net = shutil.copytree(ASSETS / "demo/controlnet", folder / "models/mon réseau")
    (weights,) = net.glob("*.safetensors")
    control = handle_file(shutil.copy(SHAPES, folder / "première esquisse.png"))
    flags = *DEMO, "--models-dir", folder / "models"
    with Server(folder, *flags, TMPDIR=str(folder)) as server:
        with client_of(server) as client:
            draw = functools.partial(client.predict, image=control, controlnet=net.name, seed=0)
            (drawn,), _ = draw(**FLUX)
            (repainted,), _ = client.predict(
                image=handle_file(SCENE),
                mask=handle_file(MASK),
                prompt="red",
                steps=4,
                api_name="/sdxl_inpaint",
            )
            shutil.copy(weights, folder / "draft").replace(weights)
            (again,), _ = draw(**FLUX)
        server.interrupt()
    assert pixels(drawn).std() > 10
    assert difference(pixels(again), pixels(drawn)) == 0
    changes, is_kept = abs(pixels(repainted) - pixels(SCENE)[..., :3]), pixels(MASK) == 0
    assert changes[~is_kept].mean() > 10 * changes[is_kept].mean()
    assert len(server.pictures()) == 3
    assert server.process.returncode == 130
    assert "Traceback" not in server.output
    assert not list(folder.glob("shardstudio-*"))


def test_sequence_goes_on_after_a_kill_and_gives_one_cards_picture(folder):
    flags, environment = (*DEMO, "--strategy", "sequence"), {"TMPDIR": str(folder)}
    with Server(folder, *flags, **environment) as server:
        with client_of(server) as client:
            client.predict(image=handle_file(SHAPES), seed=0, count=12, wait=False, **FLUX)
        wait_until(server.pictures, 300)
        server.kill()
    assert len(server.pictures()) < 12
    with Server(folder, *flags, **environment) as server, client_of(server) as client:
        assert "Jobs from the last run go on" in server.output
        jobs = functools.partial(client.predict, api_name="/jobs")
        wait_until(lambda: {job["state"] for job in jobs()} == {"done"}, 300)
    records = [read_record(path) for path in server.pictures()]
    assert [record["seed"] for record in records] == [*range(12)]
    assert {record["run"]["strategy"] for record in records} == {"sequence"}
    request = "--image", SHAPES, "--prompt", FLUX["prompt"], "--steps", "4"
    (alone,) = generate(folder, "flux", *request, "--gpus", "0")
    assert difference(pixels(server.pictures()[0]), pixels(alone)) <= 1


def test_guidance_on_a_wildcards_files_gives_one_cards_picture(folder):
    for name in ("à.png", "画.png"):
        shutil.copy(SCENE, folder / name)
    request = "inpaint", "--mask", MASK, "--prompt", "red", "--steps", "4", "--out", "résultats 画"
    shared = generate(folder, *request, "--image", "*.png", "--strategy", "guidance")
    (alone,) = generate(folder, *request, "--image", "à.png", "--gpus", "0")
    assert [read_record(path)["run"]["strategy"] for path in shared] == ["guidance"] * 2
    assert difference(pixels(shared[0]), pixels(alone)) <= 1


def test_a_remedys_program_runs_in_cmd(folder):
    (program := folder / "env/show.cmd").parent.mkdir()
    program.write_text("@echo ran %1")
    for place in (folder, ROOT):
        text = system.program_text(PureWindowsPath(program), place)
        assert subprocess.check_output(f"{text} well", shell=True, cwd=place).strip() == b"ran well"


def test_a_double_click_starts_the_app_from_its_own_folder(folder):
    shutil.copy(ROOT / "launch.cmd", folder)
    (folder / "bin").mkdir()
    (folder / "bin/uv.cmd").write_text("@if exist launch.cmd echo uv %*")
    environment = os.environ | {"PATH": f"{folder / 'bin'};{os.environ['PATH']}"}
    shown = subprocess.check_output(f'"{folder / "launch.cmd"}"', shell=True, env=environment)
    assert shown.strip() == b"uv run launch.py --open-browser"


def test_the_systems_own_limits_are_read():
    assert windows.commit_room_bytes() > 2**28
    assert windows.budget_bytes(2**40 + 1) is None  # no adapter has that LUID
