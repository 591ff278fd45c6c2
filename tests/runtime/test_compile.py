import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from shardstudio.runtime import compile as compiling


class BasicTransformerBlock(nn.Module):
    def forward(self, states, variant):
        return states + len(variant)


@pytest.mark.parametrize("limit", [compiling.COMPILED_VARIANTS, 5])
def test_every_variant_is_compiled_however_many_came_before(monkeypatch, limit):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(compiling, "COMPILED_VARIANTS", limit)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    compiling.compile_blocks(block := BasicTransformerBlock(), ["BasicTransformerBlock"])
    with ThreadPoolExecutor(1) as pool:  # as in a worker, not the thread that loaded it
        sums = pool.map(lambda n: block(torch.zeros(()), "x" * n).item(), range(12))
        assert list(sums) == list(range(12))
    assert len(graphs) == 12
