"""Ranks as processes that exchange through NCCL. Without GPUs, gloo stands in for it."""

import datetime
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from shardstudio.errors import CollectivesFailed
from shardstudio.runtime import devices
from shardstudio.runtime.parallel.peers import Exchange, Peers

_TEST_ELEMENTS = 2**16
# The engine ends a group as soon as a rank fails or its self-test hangs. A rank may rightly wait
# for long, while another loads.
_TIMEOUT = datetime.timedelta(hours=1)


class NcclPeers(Peers):
    def __init__(
        self,
        store: Path,
        rank: int,
        shares: Sequence[float],
        device: torch.device,
        peer_access: bool,
    ) -> None:
        """The ranks find each other in the file ``store``."""
        super().__init__(rank, shares)
        self._device = device
        stand_in = devices.virtual_collectives(device)
        self._calls = stand_in or distributed
        try:
            direct = device.type == "cuda"
            self._wire = device if direct or stand_in else torch.device("cpu")
            if sys.platform == "linux":  # the ranks share a machine, so nothing listens outside it
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_DEBUG", "WARN")  # its reasons then reach the log
            os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or it queues behind the model
            if not peer_access:
                os.environ["NCCL_P2P_DISABLE"] = "1"
            distributed.init_process_group(
                "nccl" if direct else "gloo",
                store=distributed.FileStore(str(store), self.count),
                rank=rank,
                world_size=self.count,
                timeout=_TIMEOUT,
                device_id=device if direct else None,
            )
            self._on_host = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
            sound = self._self_test()
        except (RuntimeError, ValueError, AttributeError) as error:
            raise CollectivesFailed(f"they could not connect ({_words(error)})") from error
        if not sound:
            raise CollectivesFailed("test data arrived corrupted")

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.to(self._wire).contiguous()
        self._calls.all_reduce(total)
        return tensor if total is tensor else tensor.copy_(total)

    def start_gathering(self, own: torch.Tensor, counts: Sequence[int], dim: int) -> Exchange:
        """Each pair of ranks exchanges directly, since an all-gather wants equal lengths."""
        outermost = own.movedim(dim, 0)  # so that each rank's part is contiguous
        whole = torch.empty(sum(counts), *outermost.shape[1:], dtype=own.dtype, device=self._wire)
        parts, calls = whole.split(list(counts)), self._calls
        parts[self.rank].copy_(outermost)
        operations = []
        for peer in (peer for peer in range(self.count) if peer != self.rank):
            operations.append(calls.P2POp(calls.isend, parts[self.rank], peer))
            operations.append(calls.P2POp(calls.irecv, parts[peer], peer))
        works = calls.batch_isend_irecv(operations) if operations else ()
        return Exchange(whole.movedim(0, dim), works, own.device)

    def gather_objects(self, own: Any) -> list[Any]:
        objects = [None] * self.count
        self._calls.all_gather_object(objects, own, self._on_host)
        return objects

    def _self_test(self) -> bool:
        generator = torch.Generator().manual_seed(0)
        # Whole numbers, whose sum is exact in any order.
        rows = torch.randint(1, 1000, (self.count, _TEST_ELEMENTS), generator=generator).float()
        mine = rows[self.rank : self.rank + 1].to(self._device, copy=True)
        gathered, total = self.gather(mine).cpu(), self.sum(mine).cpu()
        return torch.equal(gathered, rows) and torch.equal(total[0], rows.sum(dim=0))


def _words(error: Exception) -> str:
    """NCCL puts its reason on the last lines, after which torch may add a C++ stack."""
    return " ".join(str(error).partition("Exception raised from")[0].split())
