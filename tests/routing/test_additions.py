"""What people add to a pipeline survives ``route`` and ``unroute``, and works across a cut."""

import collections
import functools

import diffusers
import numpy as np
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

from shardstudio.routing import bridge_devices, route, unroute
from tests import tiny
from tests.routing import families
from tests.routing.additions import ADDITIONS, PIPELINES, Script, load_ip_adapter, quantise
from tests.routing.helpers import (
    MIXED,
    assert_same,
    denoiser,
    gpu,
    run,
    spread,
    weight_devices,
    with_cut_denoiser,
)


@functools.cache
def on_one_device(name, addition=None):
    script = Script(PIPELINES[name][0]())
    if addition:
        ADDITIONS[addition](script)
    return script.draw()


@pytest.mark.parametrize(
    ("name", "addition"),
    [
        *(("flux", a) for a in ("first block", "magcache", "replaced forward", "ip-adapter")),
        ("wan", "seacache"),
    ],
)
def test_what_joins_tensors_across_a_cut_gives_the_one_device_picture(machine, name, addition):
    expected = on_one_device(name, addition)
    assert np.abs(expected - on_one_device(name)).max() > 1e-3
    script = Script(with_cut_denoiser(PIPELINES[name][0](), share=0.4))
    ADDITIONS[addition](script)
    with pytest.raises(RuntimeError, match=MIXED):
        script.draw()
    denoiser(script.pipe)._reset_stateful_cache()
    route(script.pipe, strict=addition == "ip-adapter")  # which hooks alone must see to
    assert_same(script.draw(), expected)


@pytest.mark.parametrize("addition", ["layerwise casting", "taylorseer", "fastercache", "pyramid"])
@pytest.mark.parametrize("is_routed_first", [False, True])
def test_what_wraps_forward_survives_route_and_unroute(machine, addition, is_routed_first):
    expected = on_one_device("flux", addition)
    assert np.abs(expected - on_one_device("flux")).max() > 1e-3
    script = Script(with_cut_denoiser(families.flux()))
    if is_routed_first:
        route(script.pipe)
    ADDITIONS[addition](script)
    for change in (route, unroute):
        change(script.pipe)
        assert_same(script.draw(), expected)


def test_a_cache_may_be_disabled_after_routing(machine):
    script = Script(with_cut_denoiser(families.flux()))
    ADDITIONS["taylorseer"](script)
    route(script.pipe).transformer.disable_cache()
    assert_same(script.draw(), on_one_device("flux"))


def test_the_text_cache_knows_each_prompt_by_one_address(machine):
    script, seen = Script(route(families.nucleus().to(gpu(0)), home=gpu(1))), []
    ADDITIONS["text cache"](script)

    def keep(model, args, kwargs):
        seen.append(kwargs["encoder_hidden_states"])  # so that no address is used twice

    script.pipe.transformer.register_forward_pre_hook(keep, with_kwargs=True)
    assert_same(script.draw(), on_one_device("nucleus"))
    assert (len(seen), len({tensor.data_ptr() for tensor in seen})) == (6, 2)


def test_a_users_own_accelerate_hook_and_vae_wrapper_stay(machine):
    class Halve(ModelHook):
        def post_forward(self, module, output):
            return output / 2

    def add(pipe):
        add_hook_to_module(pipe.transformer.proj_out, Halve(), append=True)
        decode = pipe.vae.decode
        pipe.vae.decode = lambda latents, **options: decode(-latents, **options)
        return pipe

    expected = run(add(families.flux()))
    for order in ((add, route), (route, add)):
        pipe = order[1](order[0](with_cut_denoiser(families.flux())))
        assert_same(run(pipe), expected)
        assert_same(run(unroute(pipe)), expected)


def test_an_ip_adapter_joins_a_split_unet_where_it_lies(machine):
    script = Script(route(with_cut_denoiser(tiny.inpaint()), strict=True))
    before = weight_devices(script.pipe)
    load_ip_adapter(script)
    assert set(before) < set(weight_devices(script.pipe))
    crossing = [m for path, m in script.pipe.unet.named_modules() if path.endswith("attn2")]
    devices = [(m.to_q.weight.device, m.processor.to_k_ip[0].weight.device) for m in crossing]
    assert set(devices) == {(gpu(0), gpu(0)), (gpu(1), gpu(1))}
    assert_same(script.draw(), on_one_device("sdxl", "ip-adapter"))


def test_a_users_own_move_gathers_a_split_model(machine):
    unet = route(spread(tiny.inpaint())).unet
    unet.to(device=unet.device, dtype=unet.dtype)
    assert len({weight.device for weight in unet.parameters()}) == 1


@pytest.mark.filterwarnings("ignore::shardstudio.routing.RoutingWarning")
def test_diffusers_own_gguf_weights_on_the_cpu_beside_a_gpu(machine):
    script = Script(families.flux().to(gpu(0)))
    script.pipe.transformer.transformer_blocks[2:].to("cpu")
    route(script.pipe)
    quantise(script)
    assert_same(script.draw(), on_one_device("flux", "gguf"))


def test_a_callback_and_clip_skip_may_reach_other_gpus(machine):
    def drawn(pipe, shift):
        def add(pipe, step, timestep, tensors):
            tensors["latents"] += shift
            return tensors

        return run(pipe, callback_on_step_end=add, clip_skip=0)

    shift = torch.rand(1, 4, 4, 4)
    expected = drawn(tiny.inpaint(), shift)
    assert_same(drawn(route(spread(tiny.inpaint())), shift.to(gpu(7))), expected)


def test_the_bridge_writes_in_place_and_hides_no_other_error(machine):
    small, large = torch.zeros(2, device=gpu(0)), torch.ones(3, 2, device=gpu(1))
    weight = torch.nn.Parameter(torch.ones(1, 2, device=gpu(2)), requires_grad=False)
    with bridge_devices(via_host=True):
        assert (small + large).device == gpu(1)
        assert torch.nn.functional.linear(large, weight).device == gpu(2)
        small += large[0]
        small[:1].mul_(large[0, :1] * 5)
        torch.add(large[0], small, out=small)
        with pytest.raises(RuntimeError, match="must match the size"):
            small + large.T
    assert small.tolist() == [6, 2]
    assert all("cpu" in link for link in machine.copied_bytes)


def test_a_processor_may_keep_state_in_its_callers_dict(machine):
    class Remembering(FluxAttnProcessor):
        def __call__(self, attn, hidden_states, text=None, mask=None, rotary=None, store=None):
            store[id(attn)].append(hidden_states)
            return super().__call__(attn, sum(store[id(attn)]), text, mask, rotary)

    def drawn(pipe):
        pipe.transformer.set_attn_processor(Remembering())
        store = collections.defaultdict(list)
        picture = run(pipe, joint_attention_kwargs={"store": store}, num_inference_steps=3)
        assert [len(states) for states in store.values()] == [3] * 8
        return picture

    assert_same(drawn(route(with_cut_denoiser(families.flux()))), drawn(families.flux()))


def test_a_lora_loaded_through_a_sharing_pipeline_moves_no_weight(machine):
    pipe = route(spread(families.flux()))
    before = weight_devices(pipe)
    diffusers.FluxImg2ImgPipeline(**pipe.components).load_lora_weights(tiny.lora(pipe))
    assert weight_devices(pipe) == before
