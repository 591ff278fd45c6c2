"""What one process needs for a request: weights by piece, and working memory by segment."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

import numpy as np

from app.checkpoints import Stack
from app.checkpoints.lora_sizes import LoraSize
from app.planning.architectures import flux, text, unet, vae
from app.planning.graph import BETWEEN, Count, Piece, Unit, Workload
from app.planning.precision import SIZES
from app.planning.segments import MARGIN, Segments, segments_of
from app.planning.storage import PLAIN, Storage
from app.planning.strategies import STAGES, Strategy
from app.planning.workspace import workspace_bytes

_DENOISERS = {"FluxTransformer2DModel": flux.step, "UNet2DConditionModel": unet.step}

Bytes = TypeVar("Bytes", int, np.ndarray)


class Footprint:
    def __init__(
        self,
        stack: Stack,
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
        denoiser, size = stack.networks[stack.denoiser], SIZES[dtypes[stack.denoiser]]
        self.step = _DENOISERS[denoiser.class_name](stack, work, size, ranks)
        self.text: list[Unit] = []
        self.text_working_bytes = 0
        for name in stack.text_encoders:
            units, activations = text.encoder(name, stack.networks[name], stack.text_tokens)
            self.text += units
            self.text_working_bytes = max(
                self.text_working_bytes, int(MARGIN * activations * SIZES[dtypes[name]])
            )
        # Asked for again for each card of each candidate plan.
        self._vae_at = functools.cache(functools.partial(vae.autoencoder, stack.networks["vae"]))
        self.vae, _ = self._vae_at(work.width * work.height)
        self.divided = strategy.divided(stack, ranks)
        if block_cache:
            flux.add_block_cache(self.step, stack, work, size)
        self._loras = self._loras_by_piece()
        # A rank loads its LoRAs whole, and slices them before it encodes the text.
        sliced_off = sum(lora.divisible - lora.divisible // ranks for lora in self._loras.values())
        self.text_working_bytes = max(self.text_working_bytes, sliced_off * size)
        # Home makes the finished picture fit for saving, in up to four copies.
        finishing = len(self.step.units) - BETWEEN
        self.step.hold(4 * self._picture_bytes("vae"), [0], finishing, finishing)
        self.step.hold(self._picture_bytes(stack.denoiser), [0], finishing, len(self.step.units))
        for index, unit in enumerate(self.step.units if storage.is_converted else ()):
            widened = max(self._call_bytes(piece) for piece in unit.pieces if piece.is_block)
            self.step.hold(widened, [index], index, index)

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
        share = 1 / self.ranks if piece.component in self.divided else 1
        return self.running_bytes(piece) - self.storage.saved_bytes(
            int(count.matrices * share), size
        )

    def running_bytes(self, piece: Piece) -> int:
        """In the precision that it computes in, with its share of the LoRAs."""
        return self._bytes(piece, piece.count)

    def _call_bytes(self, piece: Piece) -> int:
        """The most of it that is streamed in, or widened from fp8, at one time."""
        return self._bytes(piece, piece.largest_call or piece.count)

    def _bytes(self, piece: Piece, count: Count) -> int:
        dtype, lora = self.dtypes[piece.component], self._loras.get(piece.name, LoraSize())
        ranks = self.ranks if piece.component in self.divided else 1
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
        return self.file_bytes(piece) // (self.ranks if piece.component in self.divided else 1)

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

    def _vae_pixels(self, tiled: bool) -> int:
        work = self.work
        tile = vae.tile_size(self.stack.networks["vae"].config)
        return min(work.width, tile) * min(work.height, tile) if tiled else work.width * work.height

    def _picture_bytes(self, component: str) -> int:
        return 3 * self.work.width * self.work.height * SIZES[self.dtypes[component]]

    @property
    def vae_input_bytes(self) -> int:
        """A picture on its way into the VAE: as it arrives, and in the VAE's precision."""
        return self._picture_bytes(self.stack.denoiser) + self._picture_bytes("vae")

    def encoding_bytes(self, tiled: bool) -> int:
        """Before the first step, with the inputs that are held meanwhile."""
        part, pixels = self.stack.networks["vae"], self._vae_pixels(tiled) * self.step.encodes
        if self.work.previews:
            side = vae.PALETTE_LATENTS * self.stack.vae_scale
            pixels = max(pixels, (min(side, vae.tile_size(part.config)) if tiled else side) ** 2)
        activations = vae.encoding_activations(part, pixels) * SIZES[self.dtypes["vae"]]
        return int(MARGIN * (activations + self.vae_input_bytes + self.step.input_bytes))

    def decoding_bytes(self, tiled: bool) -> int:
        activations = self._vae_at(self._vae_pixels(tiled))[1] * SIZES[self.dtypes["vae"]]
        # Overlapping tiles, their rows and the joined picture are alive together.
        joining = 4 * self._picture_bytes("vae") if tiled else 0
        return int(MARGIN * (activations + joining))

    def vae_convolution_bytes(self, tiled: bool, decodes: bool = True) -> int:
        channels = vae.convolution_channels(self.stack.networks["vae"], decodes)
        return int(channels * self._vae_pixels(tiled) * SIZES[self.dtypes["vae"]])

    @functools.cached_property
    def segments(self) -> Segments:
        return segments_of(self.step, whole_only=self.ranks > 1)  # a rank runs every unit
