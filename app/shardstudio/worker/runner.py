"""Serves one rank of a plan to the engine."""

import torch

from shardstudio.events import Drawn, Progress
from shardstudio.planning.plan import cards_of
from shardstudio.protocol import LINKING, Draw, Load, Report, Share
from shardstudio.runtime import devices
from shardstudio.runtime.parallel.processes import ProcessPeers
from shardstudio.runtime.planned import PlannedPipeline
from shardstudio.worker.service import Channel, Service


class Runner(Service):
    def __init__(self, setup: Load) -> None:
        self._setup, self._alone = setup, True
        self.most_at_once = len(setup.cards) + 1
        self.pipeline = PlannedPipeline(
            setup.stack, setup.plan, setup.host, setup.hardware, group=setup.group, rank=setup.rank
        )

    def start(self, channel: Channel) -> None:
        peers = None
        if self._setup.store:
            channel.send(Progress(LINKING))
            peers = connect(self._setup, self.pipeline.home)
        self.pipeline.load(peers, channel.send)

    def run(self, task: Draw, channel: Channel) -> Drawn:
        return self.pipeline(
            task.inputs,
            task.prompt,
            task.seed,
            tile_vae=task.tile_vae,
            previews=task.previews,
            tell=channel.send,
            stop=channel.stop,
        )

    def report(self) -> Report:
        memory = devices.memory(self._setup.host, self._setup.cards)
        return Report(memory, self.pipeline.networks.cells)

    def share(self, share: Share) -> None:
        self._alone = share.alone
        self.pipeline.limit_memory(share.limit_bytes)
        if not share.alone:  # even in mid-picture, since a lower limit frees nothing by itself
            devices.release_cache(self._setup.host)

    def after_task(self) -> None:
        if not (self._alone or self.pipeline.drawing_threads):
            devices.release_cache(self._setup.host)


def connect(setup: Load, device: torch.device) -> ProcessPeers:
    assert setup.store is not None
    group = setup.plan.groups[setup.group]
    peer_access = setup.host.allows_peer_access(cards_of(group), setup.hardware.via_host)
    shares = [rank.share for rank in group]
    return ProcessPeers(setup.store, setup.rank, shares, device, peer_access)
