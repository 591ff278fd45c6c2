"""How klein's transformer and its VAE are fused, traced and cut."""

from typing import Any

import torch

from shardstudio.runtime import qwen_text
from shardstudio.runtime.attention import JointProcessor, Processor, give_rotations, in_heads
from shardstudio.runtime.network import Example, Network
from shardstudio.runtime.shared_networks import AUTOENCODER, BFL_ROW, bfl_units


class _SingleProcessor(Processor):
    """For the single blocks, where one layer feeds both the attention and the MLP."""

    def __call__(self, attn: Any, states: Any, mask: None, rotary: Any) -> Any:
        joined, width = attn.to_qkv_mlp_proj(states), attn.inner_dim

        def make(kind: str) -> torch.Tensor:
            own = joined.narrow(-1, "qkv".index(kind) * width, width)
            return in_heads(attn, own, f"norm_{kind}", rotary[0])

        travelling = self.send(make)
        queries, of_mlp = make("q"), attn.mlp_act_fn(joined[..., 3 * width :])
        attended = self.attend(queries, travelling)
        del queries, travelling
        return attn.to_out(torch.cat([attended, of_mlp], dim=-1))


def _fuse(model: Any) -> None:
    give_rotations(model.pos_embed)
    for block in model.transformer_blocks:
        block.attn.set_processor(JointProcessor())
    for block in model.single_transformer_blocks:
        block.attn.set_processor(_SingleProcessor())


def _transformer_arguments(model: Any, example: Example) -> dict[str, Any]:
    config, text = model.config, example.subject.text_tokens
    axes = len(config.axes_dims_rope)
    return {
        "hidden_states": example.floats(1, example.tokens, config.in_channels),
        "encoder_hidden_states": example.floats(1, text, config.joint_attention_dim),
        "timestep": example.floats(1),
        "guidance": example.floats(1, dtype=torch.float32) if config.guidance_embeds else None,
        "img_ids": example.integers(example.tokens, axes),
        "txt_ids": example.integers(text, axes),
    }


NETWORKS = {
    "Flux2Transformer2DModel": Network(
        bfl_units,
        _transformer_arguments,
        patch=lambda model: 2,
        fuse=_fuse,
        token_row=lambda model: BFL_ROW,
    ),
    **qwen_text.NETWORKS,
    "AutoencoderKLFlux2": AUTOENCODER,
}
