"""DoRA gives each channel of an updated weight a trained length."""

import math
from collections.abc import Sequence

import torch

from shardstudio.checkpoints.loras.keys import Update
from shardstudio.checkpoints.loras.matching import Target
from shardstudio.runtime.loras.file import LoraFile
from shardstudio.runtime.loras.layers import Region
from shardstudio.runtime.weights.files import Weights
from shardstudio.runtime.weights.loading import in_float32
from shardstudio.runtime.weights.upload import upload

_AT_ONCE = 2**22  # weights, so that this takes less of a card than a step does


def gains(
    file: LoraFile, update: Update, targets: Sequence[Target], base: Weights, device: torch.device
) -> torch.Tensor:
    """What the updated weight is multiplied by, less 1: one row, or one column.

    The weights come from their file, as the loaded ones may be divided, streamed or on other cards.
    """
    magnitude = file.tensor(update.keys["magnitude"]).float()
    rows, columns = update.shape
    by_row, by_column = torch.zeros(rows), torch.zeros(columns)

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return upload([tensor], device, torch.float32)

    for target in targets:
        weight, done = base[f"{target.path}.weight"], 0
        for run in _runs(target.origin.rows, max(1, _AT_ONCE // columns)):
            part = in_float32(weight.narrow(0, done, len(run)), device)
            delta = file.delta(update, Region([run], [range(columns)]), place)
            squares = part.flatten(1)[:, :columns].add(delta.matrix(), alpha=delta.scale).square_()
            by_row[run.start : run.stop] = squares.sum(1).cpu()
            by_column += squares.sum(0).cpu()
            done += len(run)
    if not update.scales_inputs(file.shapes):
        return _ratio(magnitude.flatten(), by_row)[:, None]
    kernel = math.prod(targets[0].shape[2:])
    by_channel = _ratio(magnitude.flatten(), by_column.view(-1, kernel).sum(1))
    return by_channel.repeat_interleave(kernel)[None]


def _runs(ranges: Sequence[range], length: int) -> list[range]:
    return [own[start : start + length] for own in ranges for start in range(0, len(own), length)]


def _ratio(magnitude: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    return torch.where(squares > 0, magnitude / squares.sqrt() - 1, 0)
