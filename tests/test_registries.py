"""Settings lie below the registries, so they repeat some names. These must agree."""

from typing import get_args

from shardstudio import pipelines, settings
from shardstudio.families import FAMILIES, family_of
from shardstudio.planning.strategies import STRATEGIES


def test_each_strategy_and_component_can_be_named_in_the_settings():
    assert tuple(STRATEGIES) == get_args(settings.StrategyName)
    components = {name for family in FAMILIES for name in family.networks}
    assert components | {"controlnet"} == set(settings.COMPONENTS)


def test_each_kind_of_model_has_a_pipeline_and_each_pipeline_one_family():
    served = {kind for pipeline in pipelines.PIPELINES for kind in pipeline.kinds}
    assert served == {kind for family in FAMILIES for kind in family.kinds}
    assert {len(set(map(family_of, pipeline.kinds))) for pipeline in pipelines.PIPELINES} == {1}
