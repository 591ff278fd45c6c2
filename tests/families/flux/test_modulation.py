"""The modulation layers run once for a picture, from host memory, and change no pixel."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from shardstudio.families.flux.runtime.modulation import modulated_norms
from shardstudio.requests.tasks import Lora
from shardstudio.runtime import virtual
from tests import jobs, tiny
from tests.runtime.runners import started

ONCE = {"modulation_once": True}


def layers_of(flux):
    models = flux.pipeline.networks.models
    blocks = (block for name in ("transformer", "controlnet") for block in models[name].modules())
    return [norm.linear for block in blocks for norm in modulated_norms(block)]


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "bfloat16"}, {"dtype": "float16", "fp8": True, "streams": True, "cards": 2}],
    ids=["float32", "bfloat16", "fp8 and streamed"],
)
def test_each_change_of_request_gives_exactly_the_plain_picture(models, options):
    requests = (
        {},
        {"prompt": "a dog"},
        {"guidance": 9},
        {"steps": 3, "controls": (jobs.control(start=0.3),)},
        {"init_image": tiny.picture(), "strength": 0.5, "steps": 4},
        {},
    )
    made = []
    for mode in (None, ONCE):
        flux = started(models, mode=mode, **options)
        made.append([flux.draw(**request) for request in requests])
    assert [jobs.difference(*pair) for pair in zip(*made, strict=True)] == [0] * len(requests)
    assert len({picture.tobytes() for picture in made[1]}) == len(requests) - 1


def test_their_weights_cross_once_for_a_prompt_and_never_live_on_the_card(models):
    plain = started(models)
    layer_bytes = sum(p.nbytes for layer in layers_of(plain) for p in layer.parameters())
    resident_bytes = virtual.machine.cards[0].allocated_bytes
    flux = started(models, mode=ONCE)
    assert virtual.machine.cards[0].allocated_bytes == resident_bytes - layer_bytes

    def sent_bytes(**options):
        virtual.machine.reset_counters()
        flux.draw(steps=6, **options)
        return virtual.machine.copied_bytes["cpu", "vgpu:0"]

    first, again = sent_bytes(), sent_bytes(seed=1)
    assert first - again == pytest.approx(layer_bytes, rel=0.02)


def test_a_lora_on_them_alone_applies_reweights_and_leaves(models, tmp_path):
    weights = load_file(models / "flux-lora-1.safetensors")
    own = {key: 5 * value for key, value in weights.items() if "norm" in key and "blocks" in key}
    save_file(own, file := tmp_path / "modulation.safetensors")
    stacks = [(), (Lora(str(file)),), (Lora(str(file), 0.4),), ()]
    made = []
    for mode in (None, ONCE):
        flux = started(models, mode=mode)
        made.append([flux.draw(loras=loras) for loras in stacks])
    assert [jobs.difference(*pair) for pair in zip(*made, strict=True)] == [0] * 4
    assert min(jobs.difference(*made[1][i : i + 2]) for i in range(3)) > 2


def test_pictures_in_flight_each_get_their_own_prompts_table(models):
    flux, prompts = started(models, cards=2, mode=ONCE), ["a cat", "dog", "fox", "a cat"] * 2
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(flux.draw, prompts))
    alone = map(started(models).draw, prompts)
    assert [jobs.difference(*pair) for pair in zip(alone, together, strict=True)] == [0] * 8
