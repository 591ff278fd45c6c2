"""The bytes of one process's weights: on a card, in their files, and on the way between."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from shardstudio.checkpoints import Stack
from shardstudio.checkpoints.formats import PLAIN, Format
from shardstudio.checkpoints.formats.quantised import Quantised, Rates
from shardstudio.checkpoints.loras.sizes import LoraSize, LoraSizes
from shardstudio.planning.cost.graph import MARGIN, Count, Mode, Piece, Unit
from shardstudio.planning.cost.step import lora_on
from shardstudio.planning.hardware.cards import Card
from shardstudio.planning.precision import SIZES
from shardstudio.units import MIB

SLOTS = 2  # on a card, for streamed modules: one computes while the next arrives
STAGING_BUFFERS, STAGING_BYTES = 4, 8 * MIB  # pinned, for each card
# Merging a LoRA takes a copy of the weight and the update's two factors, and passes over them.
_MERGING_COPIES, _MERGING_PASSES = 3, 8


def format_of(piece: Piece, stack: Stack, chosen: Format) -> Format:
    """Only a denoiser's blocks are worth converting, and a quantised file's are small already."""
    if quantised := stack.networks[piece.component].quantised:
        return quantised.format if quantised.rates(piece.paths[0]) else PLAIN
    return chosen if piece.is_block else PLAIN


@dataclass(frozen=True)
class Weights:
    stack: Stack
    pieces: Sequence[Piece]
    dtypes: Mapping[str, str]
    loras: LoraSizes
    chosen: Format
    mode: Mode
    ranks: Mapping[str, int]  # by component: those between which its weights are divided
    shares_files: bool  # with other ranks, which hold the same weights

    @functools.cached_property
    def parameters(self) -> Counter[str]:
        """By component."""
        counts: Counter[str] = Counter()
        for piece in self.pieces:
            counts[piece.component] += piece.count.total
        return counts

    def is_converted(self, piece: Piece) -> bool:
        return self._formats[piece.name].is_converted

    def speedup(self, unit: Unit, card: Card) -> float:
        return max(self._formats[p.name].speedup(card.name, card.capability) for p in unit.pieces)

    def is_narrowed_on_host(self, piece: Piece) -> bool:
        """Half as much then travels, but ranks with the same weights would each have a copy."""
        return self.is_converted(piece) and not self.shares_files

    def is_narrowed_on_arrival(self, piece: Piece) -> bool:
        """Its file's dtype is wider than the one that it is kept in."""
        narrow = self._file_widths[piece.component] > self._size(piece) and not self._rates(piece)
        return (narrow or self.is_converted(piece)) and not self.is_narrowed_on_host(piece)

    def stored_bytes(self, piece: Piece) -> int:
        return self._stored[piece.name]

    def file_bytes(self, piece: Piece) -> int:
        """Without the modulation layers, if those are set apart."""
        count, width = piece.count, self._file_widths[piece.component]
        whole = count.total * width
        if rates := self._rates(piece):
            whole = (count.total - count.matrices) * width + _packed_bytes(count, rates)
        return whole - self.modulation_file_bytes(piece)

    def modulation_file_bytes(self, piece: Piece) -> int:
        """Of those that are set apart."""
        if not self.mode.modulation_once:
            return 0
        count, width = piece.count, self._file_widths[piece.component]
        rate = rates.modulation if (rates := self._rates(piece)) else width
        return int(_modulation_matrices(count) * rate) + count.modulation_outputs * width

    def streamed_bytes(self, piece: Piece) -> int:
        """What travels to a card for each call."""
        if self.is_narrowed_on_host(piece):
            return self.stored_bytes(piece)
        return self.file_bytes(piece) // self.ranks[piece.component]

    def call_bytes(self, piece: Piece) -> int:
        """What its weights take during a call, beside themselves: widened, unpacked or merged."""
        size, ranks = self._size(piece), self.ranks[piece.component]
        needed = _MERGING_COPIES * size * self._loras[piece.name].largest_merged // ranks
        if self.is_converted(piece):
            return needed + self._wide_bytes(piece, piece.largest_call or piece.count)
        if quantised := self._quantised(piece):
            return needed + quantised.unpacking_bytes(4 if piece.count.float32 else size, ranks)
        return needed

    def call_traffic_bytes(self, piece: Piece, streamed: bool) -> float:
        """The same, as memory traffic. A cast reads the weights and writes them again."""
        stored, ranks = self.stored_bytes(piece), self.ranks[piece.component]
        moved = _MERGING_PASSES * self._size(piece) * self._loras[piece.name].all_merged / ranks
        if quantised := self._quantised(piece):
            return moved + quantised.format.traffic * self._matrices_on_card(piece.count) / ranks
        if self.is_converted(piece):
            return moved + stored + self._wide_bytes(piece, piece.count)
        if streamed and self.dtypes[piece.component] != self.stack.family.half_precision:
            return moved + 3 * self.streamed_bytes(piece) + stored  # by way of a copy
        return moved

    def slots_bytes(self, pieces: Sequence[Piece], streamed: Collection[str]) -> int:
        return max((self._slots[p.name] for p in pieces if p.name in streamed), default=0)

    @functools.cached_property
    def modulation_slots_bytes(self) -> int:
        """With what the largest of those layers takes during its call."""
        return max(
            (self._modulation_slots(p) for p in self.pieces if p.count.modulation), default=0
        )

    def _modulation_slots(self, piece: Piece) -> int:
        # A double block has two such layers, and a single block has one of half the size.
        lora, size = self._loras[piece.name], self._size(piece)
        parameters = (piece.count.modulation + lora.modulation) // 2
        kept_bytes, beside_bytes = parameters * size, _MERGING_COPIES * size * lora.largest_merged
        if (quantised := self._quantised(piece)) and (rates := self._rates(piece)):
            kept_bytes -= int(_modulation_matrices(piece.count) // 2 * (size - rates.modulation))
            beside_bytes += quantised.unpacking_bytes(size)
        elif self.is_converted(piece):
            beside_bytes += kept_bytes
            kept_bytes -= parameters * (size - self.chosen.weight_bytes)
        return self._slots_for(piece.component, kept_bytes) + beside_bytes

    @functools.cached_property
    def _formats(self) -> dict[str, Format]:
        return {piece.name: format_of(piece, self.stack, self.chosen) for piece in self.pieces}

    @functools.cached_property
    def _loras(self) -> dict[str, LoraSize]:
        return {piece.name: lora_on(piece, self.loras) for piece in self.pieces}

    @functools.cached_property
    def _stored(self) -> dict[str, int]:
        return {piece.name: self._stored_bytes(piece, piece.count) for piece in self.pieces}

    @functools.cached_property
    def _slots(self) -> dict[str, int]:
        return {
            p.name: self._slots_for(p.component, self._stored_bytes(p, p.largest_call or p.count))
            for p in self.pieces
        }

    def _slots_for(self, component: str, module_bytes: int) -> int:
        """With a part that is being cast. Only a file in float32 shows its dtype by its size."""
        is_float32 = self._file_widths[component] == SIZES[self.dtypes[component]] == 4
        is_cast = self.chosen.is_converted or not is_float32
        casting_bytes = min(STAGING_BYTES, 4 * module_bytes) if is_cast else 0
        return int(MARGIN * SLOTS * module_bytes) + casting_bytes

    def _stored_bytes(self, piece: Piece, count: Count) -> int:
        wide_bytes, size = self._wide_bytes(piece, count), self._size(piece)
        ranks, matrices = self.ranks[piece.component], self._matrices_on_card(count)
        if self.is_converted(piece):
            return wide_bytes - matrices // ranks * (size - self.chosen.weight_bytes)
        if not (rates := self._rates(piece)):
            return wide_bytes
        if self.mode.modulation_once:
            rates = rates._replace(modulation=0)
        saved = matrices * size + self._float32_bytes(piece, count) - _packed_bytes(count, rates)
        return wide_bytes - saved // ranks

    def _wide_bytes(self, piece: Piece, count: Count) -> int:
        """In the precision that it computes in, with its share of the LoRAs."""
        lora, ranks = self._loras[piece.name], self.ranks[piece.component]
        divisible = count.divisible + lora.divisible
        parameters = count.total + lora.total - divisible + divisible // ranks
        if self.mode.modulation_once and count.modulation:
            parameters -= count.modulation + lora.modulation
        return parameters * self._size(piece) + self._float32_bytes(piece, count) // ranks

    def _float32_bytes(self, piece: Piece, count: Count) -> int:
        return 2 * count.float32 if self.dtypes[piece.component] == "float16" else 0

    def _matrices_on_card(self, count: Count) -> int:
        return count.matrices - (_modulation_matrices(count) if self.mode.modulation_once else 0)

    def _size(self, piece: Piece) -> int:
        return SIZES[self.dtypes[piece.component]]

    def _quantised(self, piece: Piece) -> Quantised | None:
        """None unless the piece stays as its file has it."""
        return self.stack.networks[piece.component].quantised if self._rates(piece) else None

    def _rates(self, piece: Piece) -> Rates | None:
        quantised = self.stack.networks[piece.component].quantised
        return quantised.rates(piece.paths[0]) if quantised else None

    @functools.cached_property
    def _file_widths(self) -> dict[str, int]:
        """Bytes a plain parameter, rounded down: a file may hold layers that are not used."""
        widths = {}
        for name, parameters in self.parameters.items():
            part = self.stack.networks[name]
            size = sum(part.source.sizes[file] for file in part.files) if part.source else 0
            size = part.file_bytes or size
            width = size / parameters if size and not part.quantised else 2
            widths[name] = 2 ** int(math.log2(max(1, min(width, 4))))
        return widths


def _modulation_matrices(count: Count) -> int:
    return count.modulation - count.modulation_outputs  # less their biases


def _packed_bytes(count: Count, rates: Rates) -> int:
    modulation = _modulation_matrices(count)
    return math.ceil((count.matrices - modulation) * rates.layers + modulation * rates.modulation)
