"""What release 683bc64 gave. It wrote the PNGs and flags.json, which must stay as they are."""

import argparse
import json
from pathlib import Path

import pytest
from PIL import Image

from shardstudio.cli.main import parser
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records import request_records
from shardstudio.settings import ASSETS
from tests import jobs

HERE = Path(__file__).parent
COMMANDS = {
    "flux": "flux --seed 3",
    "two-controls": "flux --seed 4 --image shapes-2.png --preprocess canny --preprocess gray "
    "--control-scale 0.7 --control-scale 0.2 --control-end 0.75 --size 96x64 --fit pad",
    "inpaint": "inpaint --seed 5 --negative-prompt red --sampler ddim --grow 2 --feather 3 "
    "--strength 0.8 --image scene.png --mask scene-mask.png --outpaint-right 8",
}
# That release wrote these fields of `parameters` in a way that other tools misread.
_FLUX_FIELDS = (
    "Sampler: euler, CFG scale: 3.5,",
    "Sampler: Euler, Schedule type: Simple, CFG scale: 1, Distilled CFG Scale: 3.5,",
)
CORRECTED = {
    "flux": _FLUX_FIELDS,
    "two-controls": _FLUX_FIELDS,
    "inpaint": ("Sampler: ddim,", "Sampler: DDIM, Schedule type: Uniform,"),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_seed_gives_the_same_picture_and_record(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(ASSETS / "examples")
    stored = read_record(HERE / f"{name}.png")
    flags = "--demo", "--virtual-gpus", 2, "--steps", 4, "--prompt", stored["prompt"]
    code, output, _ = cli("generate", *COMMANDS[name].split(), *flags, "--out", tmp_path)
    assert code == 0
    made = Path(output.strip())
    assert jobs.difference(jobs.pixels(made), jobs.pixels(HERE / f"{name}.png")) <= 1
    stored["auto_size"] = "--size" not in COMMANDS[name]  # the release always wrote false for Flux
    stored["run"]["int8"] = False
    assert {key: read_record(made)[key] for key in stored} == stored
    with Image.open(made) as new, Image.open(HERE / f"{name}.png") as old:
        assert new.info["parameters"] == old.info["parameters"].replace(*CORRECTED[name])


@pytest.mark.parametrize(
    "path",
    [*sorted(HERE.glob("*.png")), *sorted(HERE.parent.glob("imaging/metadata/stored/*.png"))],
    ids=lambda path: path.name,
)
def test_a_stored_png_is_restored_whole(path):
    stored = read_record(path)
    request = request_records.request_of(stored)
    again = request_records.record_of(request, *request.prompts, request.seed, stored["size"], str)
    restorable = stored.keys() - {"version", "run", "inputs", "grid", "sweep"}  # not the request's
    assert json.loads(json.dumps({key: again[key] for key in restorable})) == {
        key: stored[key] for key in restorable
    }


def flags_by_command(command, name=""):
    """A flag that takes a value ends in =."""
    found = {
        name: {
            flag + "=" * (action.nargs != 0)
            for action in command._actions
            for flag in action.option_strings
        }
    }
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subcommand in action.choices.items():
                found |= flags_by_command(subcommand, f"{name} {word}".strip())
    return found


def test_every_flag_is_still_there():
    released, now = json.loads((HERE / "flags.json").read_text()), flags_by_command(parser())
    lost = {name: set(flags.split()) - now[name] for name, flags in released.items()}
    assert lost == {name: set() for name in released}
