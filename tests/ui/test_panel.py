"""The placement map, the forecast and Apply's check, for full-size models and with no worker."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from shardstudio.engine.fleet.deployment import Deployment
from shardstudio.engine.status import Loaded
from shardstudio.errors import BadInput
from shardstudio.events import Cell
from shardstudio.planning import named_host
from shardstudio.planning.strategies import check_strategy
from shardstudio.settings import Hardware, sources
from shardstudio.settings.tab_choices import restore_hardware, save_hardware
from shardstudio_ui.tabs.forecasts import Question
from shardstudio_ui.tabs.hardware.tab import check_some_job_runs
from shardstudio_ui.widgets.panel import holdings, map_html


def planned(engines, cards, task="flux", link=None, **hardware):
    engine = engines(host=named_host(cards, link), **hardware)
    subject = engine.subject(task, {}, owner=True)
    return engine, subject, engine.planner(subject, engine.hardware)


def as_loaded(plan):
    """With the cells that its ranks would report."""

    def cells(rank):
        return tuple(
            Cell(
                p.component,
                p.paths[0],
                2 * p.count.total,
                rank.cards[p.name],
                p.name in rank.streamed,
            )
            for p in plan.pieces
        )

    return Loaded("<a model>", plan, True, tuple(tuple(map(cells, g)) for g in plan.groups))


def shares(engines, cards, strategy, task="flux"):
    loaded = as_loaded(planned(engines, cards, task, strategy=strategy)[2].plan())
    found = {name: {} for name in holdings(loaded)}
    for name, own in holdings(loaded).items():
        for holding in own:
            found[name][holding.card] = found[name].get(holding.card, 0) + holding.share
    assert map_html(loaded).count('class="map-row"') == len(found)
    assert "<a model>" not in map_html(loaded)
    return found


def test_split_tokens_show_both_cards_and_encoders_only_where_they_run(engines):
    found = shares(engines, "3090,4090", "sequence")
    assert found["text_encoder"] == found["text_encoder_2"] == {1: pytest.approx(1)}
    assert found["transformer"] == pytest.approx({0: 0.31, 1: 0.69}, abs=0.03)
    assert found["controlnet"] == pytest.approx(found["transformer"])


def test_the_other_strategies_shares(engines):
    halves, copies = pytest.approx({0: 0.5, 1: 0.5}), pytest.approx({0: 1, 1: 1})
    assert shares(engines, "2x3090", "tensor")["transformer"] == halves
    guided = shares(engines, "2x3090", "guidance", "inpaint")
    assert (guided["unet"], guided["vae"]) == (halves, copies)
    assert shares(engines, "2x3090", "replicas", "inpaint")["unet"] == copies
    staged = shares(engines, "2x3090", "stages")
    assert staged["transformer"].keys() == {0, 1}
    assert [sum(own.values()) for own in staged.values()] == pytest.approx([1] * len(staged))


@pytest.mark.posix
def test_the_forecast_is_the_loaded_plan_while_a_job_would_keep_that(engines):
    engine, subject, planner = planned(engines, "2xa100", link="nvlink", strategy="auto")
    fleet, hardware, fresh = engine.fleet, engine.hardware, planner.plan().strategy
    (other,) = {"tensor", "sequence"} - {fresh}

    def forecast(hardware):
        return fleet.forecast(subject.selection, subject.stack, subject.work, hardware).strategy

    assert forecast(hardware) == fresh
    loaded = Deployment(
        subject.selection, subject.stack, planner.host, hardware, planner.named(other)
    )
    loaded.ready = True
    fleet.deployments.append(loaded)
    assert forecast(hardware) == other
    assert forecast(replace(hardware, strategy=fresh)) == fresh


def test_the_forecast_names_no_strategy_that_measuring_may_change(engines):
    engine, subject, _ = planned(engines, "2x3090", strategy="auto")
    host = named_host("2x3090")
    real = replace(host, cards=tuple(replace(c, uuid=f"none-{c.index}") for c in host.cards))
    fleet = engines(host=real, strategy="auto").fleet
    for strategy in ("auto", "sequence"):
        hardware = replace(engine.hardware, strategy=strategy)
        plan = fleet.forecast(subject.selection, subject.stack, subject.work, hardware)
        assert plan.strategy == strategy


def with_nccl(*values):
    return pytest.param(*values, marks=pytest.mark.posix)


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"strategy": "tensor", "pin": {"vae": 0}}, "tensor strategy cannot be used with"),
        ({"strategy": "replicas", "pin": {"unet": 1}}, "replicas strategy cannot be used with"),
        ({"strategy": "sequence", "gpus": (1,)}, "needs at least two GPUs"),
        with_nccl({"strategy": "tensor", "compile": True}, "No job could run.*exchange results"),
        with_nccl({"strategy": "tensor", "block_cache": 0.1}, "No job could run.*skipping a step"),
        ({"cap": {0: 2**20, 1: 2**20}}, "No job could run.*does not fit"),
        ({"strategy": "guidance", "block_cache": 0.1}, None),  # SDXL runs
        ({"strategy": "stages", "pin": {"vae": 1}}, None),
    ],
)
def test_apply_refuses_only_what_would_fail_every_job(engines, choices, words):
    studio = SimpleNamespace(engine=engines(host=named_host("2x3090")))
    arguments = studio, Hardware(**choices), Question("flux", {})
    if words is None:
        check_some_job_runs(*arguments)
        return
    with pytest.raises(BadInput, match=words):
        check_some_job_runs(*arguments)


def test_a_stored_pin_that_the_strategy_refuses_is_left_out_at_the_start():
    flags, warnings = {"virtual_gpus": "2"}, []
    first = sources.load(flags, {})
    save_hardware(first, replace(first.hardware, strategy="tensor", pin={"vae": 1}))
    check = functools.partial(check_strategy, named_host("2x3090"))
    hardware = restore_hardware(sources.load(flags, {}), check, warnings.append).hardware
    assert (hardware.strategy, hardware.pin) == ("tensor", {})
    assert "each GPU needs every component" in warnings[0]
