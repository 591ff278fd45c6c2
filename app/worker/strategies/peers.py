"""The other ranks of a group: NCCL between real GPUs, gloo through host memory otherwise."""

import datetime
import os
import sys
from pathlib import Path

import torch
from torch import distributed

from app.planning.plan import cards_of
from app.protocol import Load
from app.worker.service import CollectivesFailed

_TEST_ELEMENTS = 2**16
# The engine ends a group as soon as a rank fails; this only bounds a wait that it cannot see.
_TIMEOUT = datetime.timedelta(hours=1)


class Peers:
    def __init__(
        self, store: Path, rank: int, count: int, device: torch.device, peer_access: bool
    ) -> None:
        self.rank, self.count, self._device = rank, count, device
        try:
            direct = device.type == "cuda" and distributed.is_nccl_available()
            self._wire = device if direct else torch.device("cpu")
            if sys.platform == "linux":  # the ranks share a machine, so nothing listens outside it
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_DEBUG", "WARN")  # its reasons then reach the log
            if not peer_access:
                os.environ["NCCL_P2P_DISABLE"] = "1"
            distributed.init_process_group(
                "nccl" if direct else "gloo",
                store=distributed.FileStore(str(store), count),
                rank=rank,
                world_size=count,
                timeout=_TIMEOUT,
                device_id=device if direct else None,
            )
            sound = self._self_test()
        except (RuntimeError, ValueError, AttributeError) as error:
            raise CollectivesFailed(f"they could not connect ({_words(error)})") from error
        if not sound:
            raise CollectivesFailed("test data arrived corrupted")

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrites ``tensor``."""
        total = tensor.to(self._wire).contiguous()
        distributed.all_reduce(total)
        return tensor if total is tensor else tensor.copy_(total)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, joined along the first dimension in rank order."""
        mine = tensor.to(self._wire).contiguous()
        parts = [torch.empty_like(mine) for _ in range(self.count)]
        distributed.all_gather(parts, mine)
        return torch.cat(parts).to(tensor.device)

    def agree_to_stop(self, wish: bool, position: tuple[int, int]) -> bool:
        """All ranks stop together or not at all.

        A rank that ran on alone would pair its next picture with the others' old one, and all
        would return wrong pictures without an error. ``position`` proves that none has.
        """
        rows = self.gather(torch.tensor([[wish, *position]])).tolist()
        if any(tuple(row[1:]) != position for row in rows):
            raise RuntimeError("the ranks of the group are out of step")
        return any(row[0] for row in rows)

    def _self_test(self) -> bool:
        generator = torch.Generator().manual_seed(0)
        # Whole numbers, whose sum is exact in any order.
        rows = torch.randint(1, 1000, (self.count, _TEST_ELEMENTS), generator=generator).float()
        mine = rows[self.rank : self.rank + 1].to(self._device, copy=True)
        gathered, total = self.gather(mine).cpu(), self.sum(mine).cpu()
        return torch.equal(gathered, rows) and torch.equal(total[0], rows.sum(dim=0))


def connect(setup: Load, device: torch.device) -> Peers:
    assert setup.store is not None
    group = setup.plan.groups[setup.group]
    peer_access = setup.host.allows_peer_access(cards_of(group), setup.hardware.via_host)
    return Peers(setup.store, setup.rank, len(group), device, peer_access)


def _words(error: Exception) -> str:
    """NCCL puts its reason on the last lines, after which torch may add a C++ stack."""
    return " ".join(str(error).partition("Exception raised from")[0].split())
