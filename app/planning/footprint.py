"""What one process needs for a request: weights by piece, and working memory by segment."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from app.checkpoints import Stack
from app.checkpoints.lora_sizes import LoraSize
from app.planning.cards import Card
from app.planning.graph import BETWEEN, Count, Mode, Piece, TokenShare, Unit, Workload
from app.planning.precision import SIZES
from app.planning.profile import Amount, largest
from app.planning.segments import MARGIN, Segments, segments_of
from app.planning.step import denoising_step, unit_of
from app.planning.storage import PLAIN, Storage
from app.planning.strategies import STAGES, Strategy
from app.planning.subjects import StackProfiles
from app.planning.vae import Vae
from app.planning.workspace import workspace_bytes
from app.units import MIB

Bytes = TypeVar("Bytes", int, np.ndarray)
SLOTS = 2  # on a card, for streamed modules: one computes while the next arrives
STAGING_BUFFERS, STAGING_BYTES = 4, 8 * MIB  # pinned, for each card


class Footprint:
    def __init__(
        self,
        stack: Stack,
        profiles: StackProfiles,
        work: Workload,
        dtypes: Mapping[str, str],
        *,
        storage: Storage = PLAIN,
        strategy: Strategy = STAGES,
        ranks: int = 1,
        block_cache: bool = False,
        workspaces: bool = False,
        mode: Mode,
        share: TokenShare,
    ) -> None:
        """``workspaces`` is for real GPUs, which need more than their tensors."""
        self._workspaces = workspaces
        self._speeds: dict[tuple[float, ...], float] = {}
        self.stack, self.work, self.dtypes = stack, work, dtypes
        self.storage, self.strategy, self.ranks = storage, strategy, ranks
        self.mode, self.share = mode, share
        self.divided = strategy.divided(stack, ranks)
        self.step = denoising_step(
            stack,
            profiles,
            work,
            ranks=self._ranks_of(stack.denoiser),
            batch_parts=ranks if strategy.splits_batch else 1,
            block_cache=block_cache,
            token_ranks=ranks if strategy.splits_tokens else 1,
            token_part=share.part,
            mode=mode,
        )
        self.text = [
            unit_of(name, unit, functools.partial(Amount.at, ranks=self._ranks_of(name)))
            for name, profile in profiles.text_encoders.items()
            for unit in profile.units
            if share.is_first
        ]
        self._vae = Vae(stack, profiles, work, share)
        self.vae = self._vae.unit
        self._loras = self._loras_by_piece()
        self.text_working_bytes = self._add_text_encoding(profiles)
        self._add_pictures()
        for index, unit in enumerate(self.step.units if storage.is_converted else ()):
            widened = max(self._call_bytes(piece) for piece in unit.pieces if piece.is_block)
            self.step.hold(widened, [index], index, index)
        if mode.modulation_once:
            self._add_modulation_outputs()
        self.step.put_home_first()

    def _add_modulation_outputs(self) -> None:
        """A network's cards each hold all of them for a step."""
        for name in (*self.stack.controlnets, self.stack.denoiser):
            own = [index for index, unit in enumerate(self.step.units) if unit.component == name]
            outputs = sum(p.count.modulation_outputs for p in self.pieces if p.component == name)
            self.step.hold(outputs * SIZES[self.dtypes[name]], own, own[0], own[-1])

    def seconds(self, unit: Unit, card: Card) -> float:
        """Its arithmetic and its memory traffic, by estimate."""
        dtype, moved_bytes = self.dtypes[unit.component], unit.moved_bytes
        # The unit has a share of the modulation weights' traffic. A step reads all or none.
        modulation = unit.calls * self.modulation_bytes(unit)
        moved_bytes += modulation * ((not self.mode.modulation_once) - self.share.part)
        products = card.product_flops(dtype, convolution=unit.component == "vae")
        return (
            (unit.flops - unit.attention_flops) / products
            + unit.attention_flops / card.attention_flops(dtype)
            + moved_bytes / card.memory_bytes_per_second
        )

    def modulation_bytes(self, unit: Unit) -> int:
        parameters = sum(piece.count.modulation for piece in unit.pieces)
        return parameters * SIZES[self.dtypes[unit.component]]

    def speed(self, card: Card) -> float:
        """The FLOPs a second at which a card gets through a step."""
        key = card.flops, card.attention_share, card.float32_share, card.flops_per_byte
        if key not in self._speeds:
            seconds = sum(self.seconds(unit, card) for unit in self.step.units)
            self._speeds[key] = sum(unit.flops for unit in self.step.units) / seconds
        return self._speeds[key]

    def _ranks_of(self, component: str) -> int:
        """Those between which its weights are divided."""
        return self.ranks if component in self.divided else 1

    def _add_text_encoding(self, profiles: StackProfiles) -> int:
        """Gives home the encoders' outputs, and returns what a card with an encoder needs."""
        output_bytes, beside_outputs = 0.0, 0.0
        for name, profile in profiles.text_encoders.items():
            own = sum(port.size_bytes.at() for port in profile.outputs)
            peak = largest(profile.peak_bytes, ranks=self._ranks_of(name))
            output_bytes, beside_outputs = output_bytes + own, max(beside_outputs, peak - own)
        # The embeddings are joined from those outputs, and are what a step takes at any size.
        prompt_bytes = sum(port.size_bytes.fixed for port in profiles.plain_denoiser.inputs)
        on_home = output_bytes + (1 + self.work.passes) * prompt_bytes
        self.step.hold(on_home, [self.step.home], -BETWEEN, -BETWEEN)
        # A rank loads its LoRAs whole, and slices them before it encodes the text.
        divisible = sum(lora.divisible for lora in self._loras.values())
        sliced_off = divisible - divisible // self._ranks_of(self.stack.denoiser)
        loading_bytes = sliced_off * SIZES[self.dtypes[self.stack.denoiser]]
        return max(int(MARGIN * (on_home + beside_outputs)), loading_bytes)

    def _add_pictures(self) -> None:
        """Those that home holds as pixels."""
        end, pixels = len(self.step.units), self.work.width * self.work.height
        picture_bytes = self._picture_bytes(self.stack.denoiser, pixels)
        if self.work.encodes:  # a pipeline may keep one that it has encoded
            self.step.hold(picture_bytes, [self.step.home], 0, end)
            self.step.input_bytes += picture_bytes
        # Home makes the finished picture fit for saving, in up to four copies.
        finishing = end - BETWEEN
        self.step.hold(
            4 * self._picture_bytes("vae", pixels), [self.step.home], finishing, finishing
        )
        self.step.hold(picture_bytes, [self.step.home], finishing, end)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return [piece for unit in (*self.step.units, *self.text, self.vae) for piece in unit.pieces]

    @functools.cached_property
    def parameters(self) -> Counter[str]:
        """By component."""
        counts: Counter[str] = Counter()
        for piece in self.pieces:
            counts[piece.component] += piece.count.total
        return counts

    def is_converted(self, piece: Piece) -> bool:
        return self.storage.of(piece).is_converted

    def stored_bytes(self, piece: Piece) -> int:
        return self._stored[piece.name]

    @functools.cached_property
    def _stored(self) -> dict[str, int]:
        return {piece.name: self._stored_bytes(piece) for piece in self.pieces}

    def _stored_bytes(self, piece: Piece, count: Count | None = None) -> int:
        count, size = count or piece.count, SIZES[self.dtypes[piece.component]]
        if not self.is_converted(piece):
            return self._bytes(piece, count)
        matrices = count.matrices // self._ranks_of(piece.component)
        if self.mode.modulation_once:
            matrices -= count.modulation - count.modulation_outputs  # less their biases
        return self._bytes(piece, count) - self.storage.saved_bytes(matrices, size)

    def running_bytes(self, piece: Piece) -> int:
        """In the precision that it computes in, with its share of the LoRAs."""
        return self._bytes(piece, piece.count)

    def _call_bytes(self, piece: Piece) -> int:
        """The most of it that is widened from fp8 at one time."""
        return self._bytes(piece, piece.largest_call or piece.count)

    def _bytes(self, piece: Piece, count: Count) -> int:
        dtype, lora = self.dtypes[piece.component], self._loras.get(piece.name, LoraSize())
        ranks = self._ranks_of(piece.component)
        divisible = count.divisible + lora.divisible
        parameters = count.total + lora.total - divisible + divisible // ranks
        if self.mode.modulation_once and count.modulation:
            parameters -= count.modulation + lora.modulation
        return parameters * SIZES[dtype] + (2 * count.float32 // ranks if dtype == "float16" else 0)

    def _loras_by_piece(self) -> dict[str, LoraSize]:
        """What lies in no known block counts at both ends of the denoiser."""
        left, placed = dict(self.work.loras), {}
        denoiser = [piece for piece in self.pieces if piece.component == self.stack.denoiser]
        for piece in denoiser:
            if piece.paths[0] in left:
                placed[piece.name] = left.pop(piece.paths[0])
        for unit in self.text:
            if unit.component in left:
                placed[unit.pieces[0].name] = left.pop(unit.component)
        rest = LoraSize(sum(lora.total for lora in left.values()))
        return placed | {denoiser[0].name: rest, denoiser[-1].name: rest}

    def file_bytes(self, piece: Piece) -> int:
        """Without the modulation layers, if those are set apart."""
        whole = piece.count.total * self._file_widths[piece.component]
        return whole - self.modulation_file_bytes(piece)

    def modulation_file_bytes(self, piece: Piece) -> int:
        return (
            piece.count.modulation * self._file_widths[piece.component] * self.mode.modulation_once
        )

    @functools.cached_property
    def _file_widths(self) -> dict[str, int]:
        """Bytes a parameter, rounded down: a file may hold layers or networks that are not used."""
        widths = {}
        for name, parameters in self.parameters.items():
            part = self.stack.networks[name]
            size = sum(part.source.sizes[file] for file in part.files) if part.source else 0
            most = 2 if part.single_file else 4
            widths[name] = 2 ** int(math.log2(max(1, min(size / parameters or 2, most))))
        return widths

    def is_narrowed_on_host(self, piece: Piece) -> bool:
        """Half as much then travels, but ranks with the same weights would each have a copy."""
        return self.is_converted(piece) and not self.strategy.splits_tokens

    def is_narrowed_on_arrival(self, piece: Piece) -> bool:
        """Its file's dtype is wider than the one that it is kept in."""
        narrow = self._file_widths[piece.component] > SIZES[self.dtypes[piece.component]]
        return (narrow or self.is_converted(piece)) and not self.is_narrowed_on_host(piece)

    def streamed_bytes(self, piece: Piece) -> int:
        """What travels to a card for each call."""
        if self.is_narrowed_on_host(piece):
            return self.stored_bytes(piece)
        return self.file_bytes(piece) // self._ranks_of(piece.component)

    def pool_bytes(
        self, tensor_bytes: Bytes, convolution_bytes: float = 0, *, first: bool = True
    ) -> Bytes:
        """What the allocator holds for a picture with so many bytes of tensors."""
        if not self._workspaces:
            return tensor_bytes
        return tensor_bytes + workspace_bytes(tensor_bytes, convolution_bytes, first=first)

    def slots_bytes(self, pieces: Sequence[Piece], streamed: Collection[str]) -> int:
        """What a card needs to stream its share of these pieces, beside their working memory."""
        slots = max((self._slots[p.name] for p in pieces if p.name in streamed), default=0)
        return max(slots, self._modulation_slots_bytes * any(p.count.modulation for p in pieces))

    @functools.cached_property
    def _slots(self) -> dict[str, int]:
        return {
            p.name: self._slots_for(p.component, self._stored_bytes(p, p.largest_call))
            for p in self.pieces
        }

    def _slots_for(self, component: str, module_bytes: int) -> int:
        """With a part that is being cast. Only a file in float32 shows its dtype by its size."""
        is_float32 = self._file_widths[component] == SIZES[self.dtypes[component]] == 4
        is_cast = self.storage.is_converted or not is_float32
        return int(MARGIN * SLOTS * module_bytes) + is_cast * min(STAGING_BYTES, 4 * module_bytes)

    @functools.cached_property
    def _modulation_slots_bytes(self) -> int:
        """They are filled before the first block, and so have its working memory too."""
        if not self.mode.modulation_once:
            return 0
        # A double block has two such layers, and a single block has one of half the size.
        lora = max(lora.modulation for lora in self._loras.values())
        parameters = (max(piece.count.modulation for piece in self.pieces) + lora) // 2
        wide_bytes = parameters * SIZES[self.dtypes[self.stack.denoiser]]
        beside_bytes = 2 * self.step.state_bytes + wide_bytes * self.storage.is_converted
        kept_bytes = wide_bytes - self.storage.saved_bytes(parameters, wide_bytes // parameters)
        slots_bytes = self._slots_for(self.stack.denoiser, kept_bytes)
        return max(0, int(slots_bytes + beside_bytes - self.step.least_working_bytes))

    def _picture_bytes(self, component: str, pixels: int) -> int:
        return 3 * pixels * SIZES[self.dtypes[component]]

    @property
    def vae_input_bytes(self) -> int:
        """A picture on its way into the VAE: as it arrives, and in the VAE's precision."""
        pixels = self._vae.encoding.pixels
        return self._picture_bytes(self.stack.denoiser, pixels) + self._picture_bytes("vae", pixels)

    def encoding_bytes(self, tiled: bool) -> int:
        """Before the first step, with the inputs that are held meanwhile."""
        held = self.vae_input_bytes + self.step.input_bytes
        return int(MARGIN * (self._vae.encoding.peak_bytes[tiled] + held))

    def decoding_bytes(self, tiled: bool) -> int:
        # Overlapping tiles, their rows and the joined picture are alive together.
        joining = 4 * self._picture_bytes("vae", self._vae.decoding.pixels) if tiled else 0
        return int(MARGIN * (self._vae.decoding.peak_bytes[tiled] + joining))

    def vae_convolution_bytes(self, tiled: bool, decodes: bool = True) -> int:
        decoding = self._vae.decoding.convolution_bytes[tiled] if decodes else 0
        return int(max(self._vae.encoding.convolution_bytes[tiled], decoding))

    @functools.cached_property
    def segments(self) -> Segments:
        return segments_of(self.step, whole_only=self.ranks > 1)  # a rank runs every unit
