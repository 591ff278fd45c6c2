"""Scripts that call a routed pipeline's models, or their parts, themselves."""

import types

import diffusers
import pytest
import torch

from shardstudio.routing import route, unroute
from tests import tiny
from tests.routing import families
from tests.routing.helpers import MIXED, assert_same, dispatch, gpu, run, spread, with_cut_denoiser

IDS = torch.ones(1, 4, dtype=torch.long)


def test_a_text_encoder_answers_its_caller_on_the_callers_device(machine):
    pipe = route(spread(families.flux()), home=gpu(7))
    for device in (pipe.text_encoder_2.device, gpu(6), torch.device("cpu")):
        ids = torch.ones(1, 4, dtype=torch.long).to(device)
        assert pipe.text_encoder_2(ids)[0].device == device


def test_the_denoiser_of_a_users_own_loop_may_have_any_forward(machine):
    def forward(self, hidden_states):
        start = self.x_embedder(hidden_states)
        return self.proj_out(start) - start @ self.x_embedder.weight

    pipe, states = families.flux(), torch.rand(1, 4, 16)
    expected = forward(pipe.transformer, states)
    model = route(with_cut_denoiser(pipe)).transformer
    model.forward = types.MethodType(forward, model)
    assert_same(model(states), expected)
    with pytest.raises(RuntimeError, match=MIXED):  # the bridge has ended with the call
        states.to(gpu(0)) + states.to(gpu(1))
    route(pipe, strict=True)
    with pytest.raises(RuntimeError, match=MIXED):
        model(states)


def test_an_offloaded_text_encoder_answers_on_its_gpu(detected):
    pipe = families.flux()
    pipe.enable_model_cpu_offload(device="vgpu:1")
    assert pipe.text_encoder_2(IDS)[0].device == gpu(1)
    assert route(pipe).text_encoder_2(IDS)[0].device == gpu(1)


def test_forward_called_by_name_keeps_its_device_map(machine):
    pipe = families.flux()
    expected = pipe.text_encoder(IDS)[0]
    dispatch(pipe.to(gpu(0)).text_encoder, first="vgpu:2", second="vgpu:3")
    assert_same(route(pipe).text_encoder.forward(IDS)[0], expected)
    assert pipe.text_encoder._hf_hook.execution_device == "vgpu:2"


def test_a_part_called_alone_is_found_where_it_has_been_moved(machine):
    pipe, latents = families.flux(), torch.rand(1, 4, 4, 4)
    expected = pipe.vae.decoder(latents)
    route(spread(pipe)).to(gpu(7))
    assert_same(pipe.vae.decoder(latents.to(gpu(7))).cpu(), expected)


def test_a_users_own_hook_may_fetch_the_weights(machine):
    def fetch(model, args):
        model.to(gpu(0))

    encoder = route(families.flux()).text_encoder_2
    expected = encoder(IDS)[0]
    encoder.register_forward_pre_hook(fetch)
    assert_same(encoder(IDS.to(gpu(0)))[0].cpu(), expected)


def test_a_subclass_may_move_itself_within_its_call(machine):
    class Visiting(diffusers.FluxPipeline):
        def __call__(self, prompt, height, width, max_sequence_length):
            self.to(gpu(1))
            sizes = {"height": height, "width": width, "max_sequence_length": max_sequence_length}
            return super().__call__(prompt, **sizes, num_inference_steps=1, output_type="latent")

    assert run(route(tiny.quiet(Visiting(**tiny.flux_parts())))).device == gpu(1)


@pytest.mark.parametrize("then", ["call", "unroute"])
def test_ctrl_c_in_a_model_leaves_nothing_behind(machine, then):
    def interrupt(*_):
        raise KeyboardInterrupt

    pipe, latents = families.flux(), torch.rand(1, 4, 4, 4)
    ids, other = IDS.clone(), pipe.text_encoder_2(IDS * 5)[0]
    encoder = route(spread(pipe)).text_encoder_2
    hook = encoder.encoder.final_layer_norm.register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        encoder(ids)
    if then == "call":
        ids.data.mul_(5)  # which a copy that was kept would miss
        assert_same(encoder(ids)[0], other)
    else:
        unroute(pipe)
    with pytest.raises(RuntimeError, match=MIXED):
        latents.to(gpu(0)) + latents.to(gpu(1))
