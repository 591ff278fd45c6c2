"""What a PNG records of its model's files and its sweep, and how --from uses that."""

import contextlib
import copy
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstudio.cli.repeating import values_from
from shardstudio.errors import BadInput
from shardstudio.events import Saved
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records import request_records
from shardstudio.requests.batches import Sweep
from shardstudio.requests.rendering import Rendering
from shardstudio.requests.tasks import DrawRequest, Lora
from shardstudio.settings import Settings
from tests import jobs
from tests.checkpoints import hollow
from tests.imaging.metadata.test_comfy import JUNK

GRID = Path(__file__).parents[1] / "imaging/metadata/stored/grid-v1.png"
RECORD = read_record(GRID)


def test_the_stored_grid_opens_whole():
    """The file stays as it is: every later version must read it."""
    batch = request_records.sweep_of(RECORD)
    assert [(sweep.name, sweep.values) for sweep in batch.sweeps] == [("steps", (2, 4))]
    assert batch.request.prompts == ("a cat", "a dog <lora:fur.safetensors:0.7>")
    assert batch.request.loras == (Lora("styles/ink.safetensors", 0.5),)
    assert batch.request.model_variant == "kontext"
    assert request_records.rendering_of(RECORD) == Rendering(
        "bfloat16", True, 0.1, "my-depth", int8=False
    )
    assert request_records.found_parts(RECORD) == {"vae": "vae/ae.safetensors"}


def repeated(folder, **flags):
    flags["controls"] = [{"controlnet": "none"}]
    fields = values_from(GRID, "flux", flags, Settings(models_dir=folder), print)
    return fields["model_variant"], fields["vae"]


def test_the_variant_and_the_parts_go_with_the_pictures_own_model(tmp_path):
    (tmp_path / "vae").mkdir()
    hollow.write(tmp_path / "vae/ae.safetensors", hollow.original("flux-vae"))
    own = "kontext", "vae/ae.safetensors"
    assert repeated(tmp_path) == repeated(tmp_path, model="elsewhere/mine.safetensors") == own
    assert repeated(tmp_path, model="other.safetensors") == (None, None)


def test_no_other_file_stands_in_for_a_part_unasked(tmp_path):
    with pytest.raises(BadInput, match=r"VAE 'vae/ae.safetensors', which is not under.* --vae"):
        repeated(tmp_path)
    assert repeated(tmp_path, vae="mine") == ("kontext", "mine")
    assert repeated(tmp_path, base="flux-dev") == ("kontext", None)


def test_another_file_of_the_same_name_does_not_stand_in(engines, models, tmp_path):
    for folder, number in (("trained", 1), ("loras", 2)):
        (tmp_path / folder).mkdir()
        lora = models / f"flux-lora-{number}.safetensors"
        shutil.copy(lora, tmp_path / folder / "last.safetensors")
    used = tmp_path / "trained/last.safetensors"
    request = jobs.flux(controls=(), size=(32, 32), loras=(Lora(str(used)),))
    (png,) = (e.path for e in engines().submit(request).events() if isinstance(e, Saved))

    def loras(**flags):
        settings = Settings(models_dir=tmp_path / "loras")
        return DrawRequest(**values_from(png, "flux", flags, settings, print)).loras

    with pytest.raises(BadInput, match=r"last.safetensors is not the file .* with --lora"):
        loras()
    assert loras(loras=["last.safetensors"]) == (Lora("last.safetensors"),)
    shutil.copy(used, tmp_path / "loras")
    assert loras() == (Lora("last.safetensors"),)


def test_a_variant_cannot_be_swept_as_each_needs_its_own_load():
    with pytest.raises(BadInput, match="cannot be swept"):
        Sweep.parse(DrawRequest, "variant=distilled,base")


def places_in(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places_in(holder[key])


@given(st.data())
def test_any_record_gives_a_request_or_a_refusal(data):
    record = copy.deepcopy(RECORD)
    places = list(places_in(record))
    for index in data.draw(st.lists(st.integers(0, len(places) - 1), min_size=1, max_size=3)):
        holder, key = places[index]
        holder[key] = data.draw(JUNK)
    request_records.rendering_of(record)
    request_records.found_parts(record)
    with contextlib.suppress(BadInput):
        request_records.input_digests(record, request_records.request_of(record))
    with contextlib.suppress(BadInput):
        request_records.sweep_of(record)
