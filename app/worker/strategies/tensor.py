"""Divides a model's linear layers between ranks, as plain tensors.

DTensor would cost several times a step's host time, so each rank keeps its slices and the
row-split layers all-reduce their outputs.
"""

import re
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from torch import nn
from torch.utils.hooks import RemovableHandle

from app.errors import BadInput
from app.worker.strategies.hooks import Hooks
from app.worker.strategies.peers import Peers
from app.worker.upload import Slices

# diffusers' plan leaves adaLN whole, which is 6 GiB too much for two 24 GB cards.
_FLUX = FluxTransformer2DModel._tp_plan | {
    "transformer_blocks.*.norm1.linear": "rowwise_split_input",
    "transformer_blocks.*.norm1_context.linear": "rowwise_split_input",
    "single_transformer_blocks.*.norm.linear": "rowwise_split_input",
}
_T5 = {
    f"encoder.block.*.layer.*.{layer}": style
    for style, layers in (
        ("colwise", "SelfAttention.q SelfAttention.k SelfAttention.v"),
        ("colwise", "DenseReluDense.wi DenseReluDense.wi_0 DenseReluDense.wi_1"),
        ("rowwise", "SelfAttention.o DenseReluDense.wo"),
        ("heads", "SelfAttention.relative_attention_bias"),
    )
    for layer in layers.split()
}
_PLANS = {"FluxTransformer2DModel": _FLUX, "FluxControlNetModel": _FLUX, "T5EncoderModel": _T5}


class Division:
    def __init__(self, model: nn.Module, peers: Peers) -> None:
        self._model, self._peers = model, peers
        plan = _PLANS[type(model).__name__]
        self._styles: dict[str, str] = {}
        self._packed: dict[str, list[int]] = {}
        for path, layer in model.named_modules():
            if style := plan.get(
                re.sub(r"(?<=blocks\.)\d+|(?<=block\.)\d+|(?<=layer\.)\d+", "*", path)
            ):
                self._styles[path] = style if isinstance(style, str) else "rowwise"
                self._packed[path] = getattr(layer, "_tp_packed_row_blocks", [])
        self._hooks: list[RemovableHandle] = []

    def shard(self, key: str, tensor: torch.Tensor) -> Slices:
        """This rank's part, as views, so that a streamed weight can stay in its file."""
        path, _, kind = key.rpartition(".")
        style = self._styles.get(path)
        if style is None:
            return [tensor]
        if style == "colwise":
            return [self._mine(tensor, 0)]
        if kind == "bias":  # outputs are summed, so it must be added once
            return [tensor if self._peers.rank == 0 else torch.zeros_like(tensor)]
        # A packed layer takes two inputs side by side, and each of them is divided.
        blocks = tensor.split(self._packed[path] or [tensor.shape[1]], dim=1)
        return [self._mine(block, 1) for block in blocks]

    def shard_loras(self) -> None:
        """Slice newly loaded adapters as their layers are: B by column, or A by row."""
        for path, style in self._styles.items():
            layer: Any = self._model.get_submodule(path)
            if not hasattr(layer, "base_layer"):
                continue
            if (
                not hasattr(layer, "lora_A")
                or any(layer.use_dora.values())
                or any(layer.lora_bias.values())
            ):
                raise BadInput(
                    "The tensor strategy takes plain LoRAs only, not DoRA, LoKr or those with "
                    "biases. Use the stages strategy for this one."
                )
            half = layer.lora_B if style == "colwise" else layer.lora_A
            for linear in half.values():
                values = torch.cat([*self.shard(f"{path}.weight", linear.weight)], dim=1)
                linear.weight = nn.Parameter(values, requires_grad=False)

    def connect(self) -> None:
        """Call it again when LoRAs change, so that an adapter's output is inside the sum."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        for path, style in self._styles.items():
            layer = self._model.get_submodule(path)
            if style == "rowwise_split_input":
                self._hooks.append(layer.register_forward_pre_hook(self._take_share))
            if style.startswith("rowwise"):
                self._hooks.append(layer.register_forward_hook(self._add_up))

    def _take_share(self, layer: nn.Module, args: Any) -> Any:
        return (self._mine(args[0], -1),)

    def _add_up(self, layer: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
        return self._peers.sum(output)

    def _mine(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        return tensor.chunk(self._peers.count, dim)[self._peers.rank]


class ShareOfLayers(Hooks):
    def divide(self, model: nn.Module) -> Division:
        return Division(model, self.peers)


hooks = ShareOfLayers
