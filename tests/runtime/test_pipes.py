"""Ranks that exchange through pipes, here from threads."""

import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardstudio.runtime.parallel.pipes import PipePeers

COUNTS = [1, 4, 2]


@pytest.fixture
def ranks():
    pipes = [{} for _ in COUNTS]
    for one, other in itertools.combinations(range(3), 2):
        pipes[one][other], pipes[other][one] = multiprocessing.Pipe()
    return [PipePeers(rank, COUNTS, own) for rank, own in enumerate(pipes)]


def test_parts_that_are_larger_than_a_pipe_reach_every_rank(ranks, machine):
    whole = torch.randn(2, 7, 2**16, generator=torch.Generator().manual_seed(0)).bfloat16()

    def gather(peers):
        own = whole.split(COUNTS, dim=1)[peers.rank].to(f"vgpu:{peers.rank}")
        return peers.start_gathering(own, COUNTS, dim=1).result()

    with ThreadPoolExecutor(3) as pool:
        for rank, gathered in enumerate(pool.map(gather, ranks)):
            assert gathered.device.index == rank
            assert torch.equal(gathered.cpu(), whole)


def test_a_rank_that_ends_frees_the_one_that_waits_for_it(ranks):
    ranks[0]._pipes[1].close()
    with pytest.raises((EOFError, BrokenPipeError)):
        ranks[1].gather_objects("never answered")
