"""Ranks as threads exchange in order, and end together."""

import pytest
import torch

from shardstudio.runtime import devices
from shardstudio.runtime.parallel import threads
from shardstudio.runtime.virtual.streams import Event, StreamRace

COUNTS = [1, 4, 2]


@pytest.fixture
def ranks(machine):
    machine.cards.append(type(machine.cards[0])(2**28))
    return threads.RankThreads(COUNTS, [torch.device("vgpu", index) for index in range(3)])


def gathering(ranks, whole):
    def gather(rank):
        device, peers = torch.device("vgpu", rank), ranks.peers[rank]
        with devices.own_streams([device]):
            own = whole.split(COUNTS, dim=1)[rank].to(device)
            started = [peers.start_gathering(own * factor, COUNTS, dim=1) for factor in (1, 2)]
            total = peers.sum(own.sum(dim=1))
            return *(each.result().cpu() for each in started), total.cpu()

    return gather


def test_every_rank_gets_every_part_and_the_same_sum(ranks):
    whole = torch.arange(42.0).view(2, 7, 3)
    for once, twice, total in ranks.run(gathering(ranks, whole)):
        assert torch.equal(once, whole) and torch.equal(twice, 2 * whole)
        assert torch.equal(total, whole.sum(dim=1))


@pytest.mark.parametrize("skipped", range(3))
def test_each_of_its_waits_is_needed(ranks, monkeypatch, skipped):
    """So the virtual GPUs would show one that was missing."""
    peers, wait = ranks.peers[0], Event.wait

    def careless(event, stream):
        streams = [peers._outward, peers._inward]
        if stream.index or [*streams, stream].index(stream) != skipped:
            wait(event, stream)

    monkeypatch.setattr(Event, "wait", careless)
    with pytest.raises(StreamRace):
        ranks.run(gathering(ranks, torch.ones(2, 7, 3)))


def test_a_rank_that_fails_frees_the_others_and_leaves_no_message_behind(ranks):
    def work(rank):
        ranks.peers[rank].gather_objects("first")
        if rank == 1:
            raise ValueError("its own error")
        ranks.peers[rank].gather_objects("never answered")

    with pytest.raises(ValueError, match="its own error"):
        ranks.run(work)
    assert ranks.run(lambda rank: ranks.peers[rank].gather_objects(rank)) == [[0, 1, 2]] * 3
