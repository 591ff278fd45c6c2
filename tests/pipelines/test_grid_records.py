import json

import pytest

from shardstudio.cli.repeating import sweeps_from
from shardstudio.errors import BadInput
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records import request_records
from shardstudio.requests.batches import Batch, Sweep
from shardstudio.requests.tasks import InpaintRequest, Lora
from tests import jobs

STYLE = Lora(source="styles/ink.safetensors", weight=0.5)


def recorded():
    request = jobs.inpaint(prompts=("a cat", "a dog <lora:fur:0.7>"), count=2, seed=40)
    texts = "whole=on,off", "size=64x64, 128x64"
    batch = Batch(request, sweeps=tuple(Sweep.parse(InpaintRequest, text) for text in texts))
    loras = (STYLE,), (STYLE, Lora(source="animals/fur.safetensors", weight=0.7))
    sweep = request_records.sweep_record(batch, loras, str)
    # The first picture failed, so the grid has the settings of a later one.
    return batch, json.loads(json.dumps({"pipeline": "inpaint", "seed": 41, "sweep": sweep}))


def test_a_grid_restores_every_cell():
    batch, record = recorded()
    restored = request_records.sweep_of(record)
    assert (restored.sweeps, restored.pictures) == (batch.sweeps, 16)
    assert restored.request.prompts == ("a cat", "a dog <lora:animals/fur.safetensors:0.7>")
    assert (restored.request.seed, restored.request.loras) == (40, (STYLE,))


def test_a_grid_of_the_last_release_has_no_sweep():
    assert request_records.sweep_of({"pipeline": "flux", "grid": True}) is None


@pytest.mark.parametrize("key", ["settings", "prompts", "loras", "count", "seed"])
@pytest.mark.parametrize("value", [[7], {"name": "x"}, [{"name": "model", "values": 3}]])
def test_a_damaged_sweep_is_refused(key, value):
    _, record = recorded()
    record["sweep"][key] = value
    with pytest.raises(BadInput):
        request_records.sweep_of(record)


def test_generate_from_a_grid_repeats_its_sweep_unless_a_flag_sets_that(cli, tmp_path):
    def steps_made(folder, *flags):
        demo = "--demo", "--virtual-gpus", 1, "--controlnet", "none"
        code, _, errors = cli("generate", "flux", *demo, "--out", tmp_path / folder, *flags)
        assert code == 0, errors
        records = map(read_record, (tmp_path / folder).glob("*.png"))
        return sorted((r["steps"], r["seed"]) for r in records if not r.get("grid"))

    first = steps_made("first", "--prompt", "red", "--sweep", "steps=1,2")
    (grid,) = (tmp_path / "first").glob("*grid.png")
    assert steps_made("again", "--from", grid) == first
    assert [steps for steps, _ in first] == [1, 2]
    assert sweeps_from(grid, {"steps": 3}) == []
