"""The forms in which a denoiser's blocks are kept. The runtime has the other half."""

from dataclasses import dataclass

from shardstudio.checkpoints import Stack
from shardstudio.planning.cost.graph import Piece
from shardstudio.settings import Hardware


@dataclass(frozen=True)
class Storage:
    name: str
    # Of its matrices, in a torch name and in bytes. None keeps the precision that they compute in.
    dtype: str | None = None
    parameter_bytes: int | None = None
    note: str | None = None  # for a plan that uses it

    @property
    def is_converted(self) -> bool:
        """Such weights are widened for each call, and cannot be streamed from their file."""
        return self.dtype is not None

    def saved_bytes(self, matrix_parameters: int, computing_bytes: int) -> int:
        return matrix_parameters * (computing_bytes - (self.parameter_bytes or computing_bytes))

    def of(self, piece: Piece, stack: Stack) -> "Storage":
        """Only the blocks are worth converting, and a quantised file's are small already."""
        return self if piece.is_block and not stack.networks[piece.component].packing else PLAIN


PLAIN = Storage("plain")
FP8 = Storage(
    "fp8", "float8_e4m3fn", 1, "Denoiser weights are stored in fp8, which changes the picture."
)


def chosen(hardware: Hardware) -> Storage:
    return FP8 if hardware.fp8 else PLAIN
