"""Where profiles come from. After a failure of the first two, run `make profiles`."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from shardstudio.checkpoints import Part, Selection, catalog, describe
from shardstudio.engine.fleet import profiles
from shardstudio.engine.fleet.processes import Abandoned
from shardstudio.errors import BadInput
from shardstudio.planning import Workload, assumed
from shardstudio.planning.cost import profile_store
from shardstudio.planning.cost.profile import Subject, config_json
from shardstudio.runtime.tracing import shipping
from shardstudio.runtime.tracing.tracer import trace
from shardstudio.runtime.weights import loading
from shardstudio.settings import Hardware, cache_dir

VIRTUAL = assumed([2**30], "vgpu")


def shipped_or_fail(subject):
    return profile_store.shipped(subject) or pytest.fail(f"Not shipped: {subject}")


@pytest.fixture(scope="module")
def shipped():
    return shipping.catalog_profiles(shipped_or_fail)


def parameters(profile):
    return sum(piece.count.total for unit in profile.units for piece in unit.pieces)


def test_every_catalog_model_has_its_profiles_shipped(shipped):
    classes = {config["_class_name"] for config in catalog.architectures().values()}
    loaded_without_heads = {
        "Qwen3ForCausalLM": "Qwen3Model",
        "Qwen3VLForConditionalGeneration": "Qwen3VLModel",
        "Qwen2_5_VLForConditionalGeneration": "Qwen2_5_VLModel",
    }
    loaded = {loaded_without_heads.get(name, name) for name in classes}
    assert {subject.class_name for subject in shipped} >= loaded


def test_the_shipped_profiles_are_what_the_tracer_gives_today(shipped):
    """For the smallest model of each class, called in each way."""
    largest_first = sorted(shipped, key=lambda s: (-parameters(shipped[s]), s.dtype == "float16"))
    sample = {(s.class_name, s.method, s.residuals[:1]): s for s in largest_first}
    for subject in sample.values():
        assert trace(subject) == shipped[subject], subject


@pytest.mark.parametrize("name", ["flux-dev", "sdxl-inpaint", "flux-vae", "t5-xxl", "clip-l"])
def test_a_configuration_as_its_library_saves_it_finds_the_shipped_profile(name, shipped):
    stated = catalog.architectures()[name]
    subject = next(s for s in shipped if s.config_json == config_json(stated))
    config = loading.build(Part(subject.class_name, stated)).config
    saved = dict(config if isinstance(config, dict) else config.to_dict(), from_training=37000)
    assert profile_store.shipped(replace(subject, config_json=config_json(saved)))


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config.update(num_layers=18),
        lambda config: config.update(out_channels=16),
        lambda config: config.pop("guidance_embeds"),  # which is off by default
    ],
)
def test_another_configuration_does_not(change):
    config = dict(catalog.architectures()["flux-dev"])
    subject = Subject(config["_class_name"], config_json(config), "bfloat16", 512)
    assert profile_store.shipped(subject)
    change(config)
    assert not profile_store.shipped(replace(subject, config_json=config_json(config)))


def test_profiles_of_other_library_versions_are_not_used(shipped, monkeypatch):
    versions = profile_store.library_versions() | {"diffusers": "0.1"}
    monkeypatch.setattr(profile_store, "library_versions", lambda: versions)
    assert not profile_store.shipped(next(iter(shipped)))


def with_unet(**changes):
    stack = describe(Selection("demo-inpaint"))
    unet = stack.networks["unet"]
    class_name = changes.pop("class_name", unet.class_name)
    changed = replace(unet, class_name=class_name, config={**unet.config, **changes})
    return replace(stack, networks={**stack.networks, "unet": changed})


def test_a_new_model_is_traced_once_and_again_if_its_file_is_damaged(monkeypatch, empty_cache):
    asked, ask_once = [], profiles.ask_once

    def counting(setup, *args, **options):
        asked.append([subject.class_name for subject in setup.subjects])
        return ask_once(setup, *args, **options)

    def plan_after_a_restart():
        profile_store._recent.clear()
        stack = with_unet(layers_per_block=3)
        return profiles.planner(stack, Workload(64, 64), VIRTUAL, Hardware()).plan()

    monkeypatch.setattr(profiles, "ask_once", counting)
    first = plan_after_a_restart()
    assert (plan_after_a_restart(), asked) == (first, [["UNet2DConditionModel"]])
    (file,) = cache_dir().glob("profiles/*/*")
    file.write_bytes(file.read_bytes()[:100])
    assert (plan_after_a_restart(), len(asked)) == (first, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"class_name": "UNet2DModel"}, "UNet2DModel cannot be planned.*UNet2DConditionModel"),
        ({"norm_num_groups": 7}, "UNet2DConditionModel does not run with its configuration"),
    ],
)
def test_what_cannot_be_traced_is_an_error_and_not_a_guess(changes, message):
    with pytest.raises(BadInput, match=message):
        profiles.planner(with_unet(**changes), Workload(64, 64), VIRTUAL, Hardware())


@pytest.mark.workers
def test_the_wait_for_a_trace_can_be_abandoned():
    stack = with_unet(layers_per_block=4)
    with pytest.raises(Abandoned):
        profiles.planner(stack, Workload(64, 64), VIRTUAL, Hardware(), abandon=lambda: True)


def test_a_catalog_plan_starts_no_process_and_imports_no_torch(pytestconfig, tmp_path, empty_cache):
    code = (
        "import sys; from shardstudio.cli.main import main; "
        "main(['plan', 'flux', '--assume-gpus', '2x24GiB', '--json']); "
        "sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout)["fits"]
    assert not list(tmp_path.rglob("profiles"))  # where a trace would have been kept
