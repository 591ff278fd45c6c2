"""Serves the engine one rank of a plan, or all of a group's if they are threads."""

from dataclasses import replace

import torch

from shardstudio.events import Drawn, Progress, Tell
from shardstudio.planning.plan import cards_of
from shardstudio.protocol import LINKING, Draw, Load, Report, Share
from shardstudio.runtime import devices
from shardstudio.runtime.parallel.nccl import NcclPeers
from shardstudio.runtime.parallel.peers import Peers
from shardstudio.runtime.parallel.pipes import PipePeers
from shardstudio.runtime.parallel.threads import RankThreads
from shardstudio.runtime.planned import PlannedPipeline
from shardstudio.worker.service import Channel, Service


class Runner(Service):
    def __init__(self, setup: Load) -> None:
        self._setup, self._alone = setup, True
        self.most_at_once = 1 if setup.plan.in_threads else len(setup.cards) + 1
        self.pipelines = [
            PlannedPipeline(
                setup.stack, setup.plan, setup.host, setup.hardware, group=setup.group, rank=rank
            )
            for rank in setup.ranks
        ]
        self._threads: RankThreads | None = None

    def start(self, channel: Channel) -> None:
        if self._setup.plan.in_threads:
            self._start_threads(channel)
            return
        setup, (pipeline,) = self._setup, self.pipelines
        peers: Peers | None = None
        if setup.plan.transport == "pipes":
            peers = PipePeers(setup.rank, setup.shares, setup.pipes)
        elif setup.plan.transport == "nccl":
            devices.finish(pipeline.home)  # opens its context, which is no part of the test's time
            channel.send(Progress(LINKING))
            peers = connect(setup, pipeline.home)
            channel.send(Progress("Loading"))
        pipeline.load(peers, channel.send)

    def _start_threads(self, channel: Channel) -> None:
        self._threads = RankThreads(self._setup.shares, [each.home for each in self.pipelines])
        # The newest card first, for the kernels' self-test.
        for peers in sorted(self._threads.peers, key=self._capability, reverse=True):
            self.pipelines[peers.rank].build(peers, _teller(channel, peers.rank))
        self._threads.run(lambda rank: self.pipelines[rank].fill(_teller(channel, rank)))
        for pipeline in self.pipelines:
            pipeline.connect()

    def _capability(self, peers: Peers) -> tuple[int, int]:
        return self._setup.host.card(self.pipelines[peers.rank].home.index).capability

    def run(self, task: Draw, channel: Channel) -> Drawn:
        def draw(rank: int) -> Drawn:
            return self.pipelines[rank](
                task.inputs,
                task.prompt,
                task.seed,
                tile_vae=task.tile_vae,
                previews=task.previews,
                tell=_teller(channel, rank),
                stop=channel.stop,
            )

        if not self._threads:
            return draw(0)
        drawn = self._threads.run(draw)
        busy = {card: seconds for each in drawn for card, seconds in each.busy_seconds.items()}
        return replace(drawn[0], busy_seconds=busy)

    def report(self) -> Report:
        memory = devices.memory(self._setup.host, self._setup.cards)
        return Report(memory, tuple(pipeline.networks.cells for pipeline in self.pipelines))

    def share(self, share: Share) -> None:
        self._alone = share.alone
        for pipeline in self.pipelines:
            pipeline.limit_memory(share.limit_bytes)
        if not share.alone:  # even in mid-picture, since a lower limit frees nothing by itself
            devices.release_cache(self._setup.host)

    def after_task(self) -> None:
        if not (self._alone or any(pipeline.drawing_threads for pipeline in self.pipelines)):
            devices.release_cache(self._setup.host)


def _teller(channel: Channel, rank: int) -> Tell:
    """The first thread speaks for all."""
    return (lambda update: None) if rank else channel.send


def connect(setup: Load, device: torch.device) -> NcclPeers:
    assert setup.store is not None
    group = setup.plan.groups[setup.group]
    peer_access = setup.host.allows_peer_access(cards_of(group), setup.hardware.via_host)
    return NcclPeers(setup.store, setup.rank, setup.shares, device, peer_access)
