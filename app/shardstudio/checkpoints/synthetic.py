"""Stacks that need no download: real architectures that load with random weights."""

from dataclasses import replace

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.resolve import Selection, describe
from shardstudio.checkpoints.stack import Part, Stack

_CLIP_TOKENS = 77


def demo(name: str) -> Stack:
    """``name`` is flux, which comes with its ControlNet, or inpaint or edit."""
    return describe(Selection(f"demo-{name}", ("demo-controlnet",) if name == "flux" else ()))


def full_size(selection: Selection) -> Stack:
    """Catalog models, with a demo model's tokenizers padded to the real lengths."""
    stack = describe(selection)
    lender = catalog.default(*stack.family.kinds, demo=True)
    borrowed = describe(Selection(lender.name if lender.demo else "demo-flux")).helpers
    helpers = {"scheduler": Part(*stack.family.scheduler(stack.configs))}
    *others, longest = stack.family.tokenizers
    for name, length in (
        dict.fromkeys(others, _CLIP_TOKENS) | {longest: stack.text_tokens}
    ).items():
        # klein's pipeline insists on a chat template.
        config = {"model_max_length": length, "chat_template": "{{ messages[0].content }}"}
        helpers[name] = replace(borrowed.get(name, borrowed["tokenizer"]), config=config)
    return replace(stack, helpers=helpers)


def compute_bound(name: str) -> Stack:
    """The demo models with denoisers wide enough that arithmetic outweighs Python on a CPU core."""
    stack = demo(name)
    flux = {"num_attention_heads": 24, "attention_head_dim": 64, "axes_dims_rope": (16, 24, 24)}
    changes: dict[str, dict[str, object]] = {
        "transformer": {**flux, "num_layers": 1, "num_single_layers": 2},
        "controlnet": {**flux, "num_layers": 1},
        "unet": {"block_out_channels": (192, 384, 512), "attention_head_dim": (3, 6, 8)},
    }
    networks = {
        name: Part(part.class_name, {**part.config, **changes[name]}) if name in changes else part
        for name, part in stack.networks.items()
    }
    return replace(stack, networks=networks, native_size=128)
