"""A name in a tag or after --lora means one file, or the request is refused."""

import pytest

from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.requests.prompts.prompt_tags import without_tags
from shardstudio.requests.tasks import DrawRequest
from shardstudio.settings import Settings
from tests.checkpoints import hollow

FLUX = {"lora_unet_single_blocks_30_linear2.lora_down.weight": (1, 15360)}
FLUX |= {"lora_unet_single_blocks_30_linear2.lora_up.weight": (3072, 1)}
SDXL = {key.replace("single_blocks", "input_blocks"): shape for key, shape in FLUX.items()}


pytestmark = pytest.mark.links


@pytest.fixture
def resolver(tmp_path):
    for name in ("a/twin", "b/twin", "flux/style", "a/linked"):
        hollow.write(tmp_path / f"{name}.sft", FLUX)
    hollow.write(tmp_path / "a/style.sft", SDXL)
    hollow.write(tmp_path / "a/xl.sft", SDXL)
    (tmp_path / "b/linked.sft").symlink_to(tmp_path / "a/linked.sft")
    return Resolver(Settings(models_dir=tmp_path), virtual=True)


def used(resolver, owner=True, **fields):
    loras = resolver.loras(resolver.choose(DrawRequest(**fields), owner), owner)
    return [resolver.library.public_name(source) for source in loras.sources]


def in_a_tag(name):
    return {"prompts": ("a dog", f"a cat <LoRA:{name}:0.5>")}


def as_a_flag(name):
    return {"loras": [f"{name}:0.5"]}


@pytest.mark.parametrize("owner", [True, False], ids=["owner", "visitor"])
@pytest.mark.parametrize("given", [in_a_tag, as_a_flag])
def test_a_name_must_mean_one_file(resolver, given, owner):
    meant = {"style": "flux/style.sft", "style.sft": "flux/style.sft", "linked": "a/linked.sft"}
    for name, file in (meant | {"b/twin.sft": "b/twin.sft"}).items():
        assert used(resolver, owner, **given(name)) == [file]
    for name in ("twin", "twin.sft"):
        with pytest.raises(BadInput, match=r"could mean any of a/twin\.sft, b/twin\.sft\."):
            used(resolver, owner, **given(name))
    for name in ("gone", "gone.sft", "other/style.sft", "other\\style", ""):
        with pytest.raises(BadInput, match=r"names no file|not found|not offered|has no file"):
            used(resolver, owner, **given(name))


@pytest.mark.parametrize("given", [in_a_tag, as_a_flag])
def test_a_file_that_came_or_went_since_the_start_counts(resolver, tmp_path, given):
    hollow.write(tmp_path / "a/new.sft", FLUX)
    assert used(resolver, **given("new")) == ["a/new.sft"]
    hollow.write(tmp_path / "a/twin.sft", SDXL)
    assert used(resolver, **given("twin")) == ["b/twin.sft"]


def test_only_the_tags_that_cannot_be_used_are_dropped(resolver):
    prompt = "a <lora:gone:1> cat <lora:style:0.5>\n<lora:twin>a dog, <lora:xl>"
    faults = resolver.unusable_tags(prompt, "flux", owner=True)
    assert faults == ["gone", "twin", "xl"]
    lines = without_tags(prompt, faults).split("\n")
    assert [line.strip() for line in lines] == ["a cat <lora:style:0.5>", "a dog,"]
