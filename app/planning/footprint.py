"""What one process needs for a request: weights by piece, and working memory by segment."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

import numpy as np

from app.checkpoints import Stack
from app.checkpoints.lora_sizes import LoraSize
from app.planning.graph import BETWEEN, Count, Piece, Workload
from app.planning.precision import SIZES
from app.planning.profile import largest
from app.planning.segments import MARGIN, Segments, segments_of
from app.planning.step import denoising_step, unit_of
from app.planning.storage import PLAIN, Storage
from app.planning.strategies import STAGES, Strategy
from app.planning.subjects import StackProfiles
from app.planning.vae import Vae
from app.planning.workspace import workspace_bytes

Bytes = TypeVar("Bytes", int, np.ndarray)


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
    ) -> None:
        """``workspaces`` is for real GPUs, which need more than their tensors."""
        self._workspaces = workspaces
        self.stack, self.work, self.dtypes = stack, work, dtypes
        self.storage, self.strategy, self.ranks = storage, strategy, ranks
        self.divided = strategy.divided(stack, ranks)
        self.step = denoising_step(
            stack,
            profiles,
            work,
            ranks=self._ranks_of(stack.denoiser),
            batch_parts=ranks if strategy.splits_batch else 1,
            block_cache=block_cache,
        )
        self.text = [
            unit_of(name, unit, unit.flops.at(ranks=self._ranks_of(name)))
            for name, profile in profiles.text_encoders.items()
            for unit in profile.units
        ]
        self._vae = Vae(stack, profiles, work)
        self.vae = self._vae.unit
        self._loras = self._loras_by_piece()
        self.text_working_bytes = self._add_text_encoding(profiles)
        self._add_pictures()
        for index, unit in enumerate(self.step.units if storage.is_converted else ()):
            widened = max(self._call_bytes(piece) for piece in unit.pieces if piece.is_block)
            self.step.hold(widened, [index], index, index)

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
        self.step.hold(on_home, [0], -BETWEEN, -BETWEEN)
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
            self.step.hold(picture_bytes, [0], 0, end)
            self.step.input_bytes += picture_bytes
        # Home makes the finished picture fit for saving, in up to four copies.
        finishing = end - BETWEEN
        self.step.hold(4 * self._picture_bytes("vae", pixels), [0], finishing, finishing)
        self.step.hold(picture_bytes, [0], finishing, end)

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

    def _stored_bytes(self, piece: Piece) -> int:
        count, size = piece.count, SIZES[self.dtypes[piece.component]]
        if not self.is_converted(piece):
            return self.running_bytes(piece)
        matrices = count.matrices // self._ranks_of(piece.component)
        return self.running_bytes(piece) - self.storage.saved_bytes(matrices, size)

    def running_bytes(self, piece: Piece) -> int:
        """In the precision that it computes in, with its share of the LoRAs."""
        return self._bytes(piece, piece.count)

    def _call_bytes(self, piece: Piece) -> int:
        """The most of it that is streamed in, or widened from fp8, at one time."""
        return self._bytes(piece, piece.largest_call or piece.count)

    def _bytes(self, piece: Piece, count: Count) -> int:
        dtype, lora = self.dtypes[piece.component], self._loras.get(piece.name, LoraSize())
        ranks = self._ranks_of(piece.component)
        divisible = count.divisible + lora.divisible
        parameters = count.total + lora.total - divisible + divisible // ranks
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
        return int(piece.count.total * self._file_widths[piece.component])

    @functools.cached_property
    def _file_widths(self) -> dict[str, float]:
        """Bytes a parameter. A single file may hold other networks too, so it is capped."""
        widths = {}
        for name, part in self.stack.networks.items():
            size = sum(part.source.sizes[file] for file in part.files) if part.source else 0
            widths[name] = min(size / self.parameters[name], 2 if part.single_file else 4) or 2
        return widths

    def streamed_bytes(self, piece: Piece) -> int:
        """What travels to a card for each call."""
        if self.is_converted(piece):
            return self.stored_bytes(piece)
        return self.file_bytes(piece) // self._ranks_of(piece.component)

    def pool_bytes(
        self, tensor_bytes: Bytes, convolution_bytes: float = 0, *, first: bool = True
    ) -> Bytes:
        """What the allocator holds for a picture with so many bytes of tensors."""
        if not self._workspaces:
            return tensor_bytes
        return tensor_bytes + workspace_bytes(tensor_bytes, convolution_bytes, first=first)

    def largest_streamed_bytes(self, pieces: Iterable[Piece], streamed: Collection[str]) -> int:
        """The largest of these pieces that is streamed in. A step counts fp8 ones already."""
        loaded = (p for p in pieces if p.name in streamed and not self.is_converted(p))
        return max(map(self._call_bytes, loaded), default=0)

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
