"""One rank's networks, loaded where its plan puts them."""

from collections.abc import Callable
from typing import Any

import torch

from app.planning import storage
from app.planning.graph import Piece
from app.protocol import Cell, Load
from app.worker import loading
from app.worker.device_locks import DeviceLocks
from app.worker.offload import load_for_each_call
from app.worker.strategies.hooks import Divides, Hooks


class PlacedNetworks:
    def __init__(self, setup: Load) -> None:
        self._setup = setup
        self.arrangement = setup.plan.groups[setup.group][setup.rank]
        self.cards = setup.cards
        self.models: dict[str, Any] = {}
        self.divisions: dict[str, Divides] = {}
        self.cells: tuple[Cell, ...] = ()

    def device(self, card: int) -> torch.device:
        return torch.device(self._setup.host.device(card))

    def dtype(self, component: str) -> torch.dtype:
        return getattr(torch, self._setup.plan.dtypes[component])

    def load(
        self, hooks: Hooks | None, locks: DeviceLocks, report: Callable[[int, int], None]
    ) -> None:
        setup, networks = self._setup, self._setup.stack.networks
        self.models = {name: loading.build(part) for name, part in networks.items()}
        if hooks:
            self.divisions = {name: hooks.divide(self.models[name]) for name in setup.plan.divided}
        done, total = 0, sum(1 for model in self.models.values() for _ in model.parameters())
        self.read_cells()
        for name, model in self.models.items():
            division = self.divisions.get(name)
            for _ in loading.fill(
                name, networks[name], model, self._spots(name), division.shard if division else None
            ):
                done += 1
                report(done, total)
                if done % max(1, total // 10) == 0:
                    self.read_cells()
            if division:
                division.connect()
        for piece in setup.plan.pieces:
            card, spot = self.arrangement.cards[piece.name], self._spot(piece)
            for path in piece.paths:
                module = self.models[piece.component].get_submodule(path)
                locks.guard(module, card)
                if spot.streamed or spot.storage.is_converted:
                    load_for_each_call(module, self.device(card), spot.dtype, spot.storage)
        if hooks:
            hooks.install(self.models[setup.stack.denoiser])
        self.read_cells()

    def _spot(self, piece: Piece) -> loading.Spot:
        streamed = piece.name in self.arrangement.streamed
        device = (
            torch.device("cpu") if streamed else self.device(self.arrangement.cards[piece.name])
        )
        kept_as = storage.chosen(self._setup.hardware).of(piece)
        return loading.Spot(device, self.dtype(piece.component), kept_as, streamed)

    def _spots(self, component: str) -> Callable[[str], loading.Spot]:
        pieces = [piece for piece in self._setup.plan.pieces if piece.component == component]
        spots = {path: self._spot(piece) for piece in pieces for path in piece.paths}

        def spot_of(key: str) -> loading.Spot:
            # Layers that the planner does not know of, such as class embeddings, join the stem.
            return spots[loading.owner_path(key, spots) or pieces[0].paths[0]]

        return spot_of

    def read_cells(self) -> None:
        """From the tensors. Not while a picture runs, as streamed weights are then on the move."""
        cells = []
        for piece in self._setup.plan.pieces:
            model = self.models[piece.component]
            tensors = {t for path in piece.paths for t in model.get_submodule(path).parameters()}
            devices = {tensor.device for tensor in tensors}
            device, card = devices.pop(), None
            if not devices and device.type != "meta":
                # Weights in host memory show no card; theirs is the one that they visit.
                card = self.arrangement.cards[piece.name] if device.index is None else device.index
            streamed = device.type == "cpu" and self._setup.host.backend != "cpu"
            name = ", ".join(piece.paths)
            cells.append(
                Cell(piece.component, name, sum(t.nbytes for t in tensors), card, streamed)
            )
        self.cells = tuple(cells)
