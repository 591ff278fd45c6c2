"""What of a demo job carries over to the real model that "Plan for" plans."""

import functools
from types import SimpleNamespace

import pytest

from shardstudio.engine import plans
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.settings import ASSETS, Settings
from shardstudio_ui.tabs.forecasts import Question
from shardstudio_ui.tabs.hardware import outlook

TOY = {"model": "demo-flux", "steps": 8, "guidance": 3.5}


def planned(task, fields, owner=False):
    resolver = Resolver(Settings(demo=True, public=True))
    engine = SimpleNamespace(
        recommended=functools.partial(plans.recommended, resolver),
        subject=functools.partial(plans.subject, resolver, typical=True),
    )
    studio, question = SimpleNamespace(engine=engine), Question(task, fields)
    return outlook.subject(studio, question, {}, owner=owner, own_cards=False)


@pytest.mark.parametrize(
    ("task", "toy", "real"),
    [
        ("flux", TOY | {"size": "64x64", "controls": []}, {"controls": []}),
        ("flux", TOY | {"controls": [{"controlnet": "demo-controlnet"}]}, {}),
        ("flux", TOY | {"size": (512, 768), "steps": 12}, {"size": "512x768", "steps": 12}),
        ("inpaint", {"model": "demo-inpaint", "steps": 8, "guidance": 1.5, "strength": 1}, {}),
        ("inpaint", {"strength": 0.5, "guidance": 1}, {"strength": 0.5, "guidance": 1}),
        ("edit", {"model": "demo-edit", "steps": 8, "size": "128x128"}, {}),
    ],
)
def test_only_what_the_user_set_carries_over(task, toy, real):
    expected = plans.subject(Resolver(Settings()), task, real, typical=True)
    subject = planned(task, toy)
    assert (subject.selection, subject.work) == (expected.selection, expected.work)


def test_a_model_that_is_no_toy_is_planned_as_it_is_but_only_for_who_may_have_it():
    fields = {"model": "flux-schnell", "controls": []}
    assert planned("flux", fields, owner=True).work.steps == 4
    for name in ("model", "base", "vae"):
        with pytest.raises(BadInput, match="not offered here"):
            planned("flux", TOY | {name: str(ASSETS / "demo/edit")})


@pytest.mark.parametrize("steps", ["0", "1001", "2.5", "many"])
def test_wrong_steps_are_refused_by_their_label(steps):
    with pytest.raises(BadInput, match=r"^Planned steps is .* from 1 to 1000\.$"):
        outlook.typed_fields("", steps)
