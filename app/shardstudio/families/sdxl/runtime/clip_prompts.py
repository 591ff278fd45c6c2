"""Encodes weighted and long prompts for SDXL, one window of CLIP's tokens after another."""

from collections.abc import Sequence
from typing import Any

import torch

from shardstudio.families.sdxl.family import COMMA_REACH
from shardstudio.requests.prompts.emphasis import Run

Window = list[tuple[int, float]]  # tokens with their weights, without the start and the end


def windows(tokenizer: Any, parts: Sequence[Sequence[Run]]) -> list[Window]:
    """A window that is full ends at a comma, if one is near, so that a phrase stays whole."""
    room, found = tokenizer.model_max_length - 2, []
    comma, reach = _ids(tokenizer, ","), int(COMMA_REACH * room)
    for runs in parts:
        left = [(token, run.weight) for run in runs for token in _ids(tokenizer, run.text)]
        while len(left) > room:
            ends = range(room, room - reach, -1)
            end = next((end for end in ends if [left[end - 1][0]] == comma), room)
            found.append(left[:end])
            left = left[end:]
        found.append(left)
    return found


def encode(
    encoder: Any,
    tokenizer: Any,
    own: Sequence[Window],
    count: int,
    device: torch.device,
    clip_skip: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """``count`` windows side by side, and the first one's own output. They are on the CPU.

    As in ComfyUI, a weight scales a token's distance from the empty prompt.
    """

    def run(window: Window) -> tuple[torch.Tensor, torch.Tensor]:
        ids = [tokenizer.bos_token_id, *(token for token, _ in window), tokenizer.eos_token_id]
        ids += [tokenizer.pad_token_id] * (tokenizer.model_max_length - len(ids))
        outputs = encoder(torch.tensor([ids]).to(device), output_hidden_states=True)
        return outputs.hidden_states[-clip_skip].cpu(), outputs[0].cpu()

    empty, _ = run([])
    encoded, states = [run(window) for window in own], []
    for window, (hidden, _) in zip(own, encoded, strict=True):
        weights = torch.ones(hidden.shape[1], 1)
        weights[1 : 1 + len(window), 0] = torch.tensor([weight for _, weight in window])
        states.append(torch.lerp(empty.float(), hidden.float(), weights).to(hidden.dtype))
    return torch.cat([*states, *[empty] * (count - len(own))], dim=1), encoded[0][1]


def _ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
