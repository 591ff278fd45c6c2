"""Remove, colour matching and notices about pictures, from a request to its PNG."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from shardstudio.cli.main import parser
from shardstudio.cli.request_flags import request_values
from shardstudio.engine import plans
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.events import Notice, Saved
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.pipeline import no_map
from shardstudio.pipelines.records import request_records
from shardstudio.settings import Settings
from tests import jobs, tiny
from tests.pipelines.cases import edit


@pytest.fixture(scope="module")
def resolver(models):
    return Resolver(Settings(models_dir=models))


@pytest.mark.parametrize(
    ("model", "usual", "removing"),
    [
        ("sdxl-inpaint", 0.99, 0.8),
        ("sdxl", 0.99, 0.6),
        ("flux-dev", 0.85, 0.6),
        ("flux-schnell", 0.85, 0.6),
        ("flux-fill", 1.0, 0.8),
    ],
)
def test_remove_gets_a_strength_that_leaves_its_fill_a_say(resolver, model, usual, removing):
    def strength(**values):
        chosen = plans.recommended(resolver, "inpaint", {"model": model, **values}, True)
        is_told = any("Remove" in n for n in chosen.pipeline.notices(chosen.request, chosen.stack))
        return chosen.request.strength, is_told

    assert strength() == (usual, False)
    assert strength(remove=True) == (removing, False)
    assert strength(remove=True, strength=1) == (1, True)


def test_the_flags():
    flags = parser().parse_args(["generate", "inpaint", "--remove", "--match-colours"])
    assert request_values(flags) == {"remove": True, "match_colours": True}


def test_no_task_gives_hidden_colours_to_its_model(resolver):
    def inputs(hidden):
        cut_out = Image.composite(tiny.picture(), Image.new("RGB", (32, 32), hidden), tiny.mask())
        cut_out.putalpha(tiny.mask())
        requests = (
            jobs.flux(controls=(), init_image=cut_out, size=(48, 64)),
            jobs.inpaint(image=cut_out, outpaint=(8, 0, 0, 0)),
            edit("klein", cut_out),
            edit("kontext", cut_out, cut_out),
        )
        chosen = [resolver.choose(request, True) for request in requests]
        return [each.pipeline.prepare(each.request, each.stack, no_map) for each in chosen]

    assert inputs("red") == inputs("blue")


def test_jobs_remove_match_colours_tell_how_a_mask_was_read_and_restore(engines):
    engine, area = engines(), np.asarray(tiny.mask()) > 0
    erased = tiny.picture()
    erased.putalpha(ImageOps.invert(tiny.mask()))

    def result(colour, **options):
        photo = Image.composite(Image.new("RGB", (32, 32), colour), tiny.picture(), tiny.mask())
        request = jobs.inpaint(model="sdxl", image=photo, mask=erased, strength=0.7, **options)
        events = list(engine.submit(request).events())
        assert any(isinstance(e, Notice) and "erased from it" in e.text for e in events)
        [path] = [event.path for event in events if isinstance(event, Saved)]
        restored = request_records.request_of(read_record(path))
        assert (restored.remove, restored.match_colours) == (request.remove, request.match_colours)
        assert np.array_equal(jobs.pixels(path)[~area], jobs.pixels(photo)[~area])
        return jobs.pixels(path)

    removed = result("red", remove=True)
    assert jobs.difference(result("red"), result("blue")) > 0
    assert jobs.difference(removed, result("blue", remove=True)) == 0
    assert jobs.difference(removed, result("red", remove=True, match_colours=True)) > 2
