"""Watches one call of a network: what each unit computes, and the life of every tensor.

Time is counted as in ``planning.cost.graph``. Unit i runs at time i, and work that returns to
earlier units, as a ControlNet's heads do, happens at ``BETWEEN`` after the latest.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardstudio.planning.cost.graph import BETWEEN
from shardstudio.routing.containers import map_tensors, tensors_in
from shardstudio.runtime import operations
from shardstudio.runtime.network import Units

_PRODUCTS = operations.aten.mm.default, operations.aten.addmm.default


@dataclass(eq=False)
class Life:
    """Of one storage, which all views of a tensor share."""

    size_bytes: int
    maker: int | None  # None for an argument of the call
    born: float
    died: float = math.inf
    arrivals: dict[int, float] = field(default_factory=dict)  # by each other unit that reads it
    views: dict[Any, int] = field(default_factory=dict)  # the bytes of those that they read
    fetched: float | None = None  # when a module with several units last took it

    @property
    def copied_bytes(self) -> int:
        return sum(self.views.values())


@dataclass
class UnitRecord:
    flops: int = 0
    attention_flops: int = 0  # among those
    moved_bytes: int = 0  # by the kernels that wait for memory
    linear_flops: int = 0  # among all, those of the layers that int8 would take
    linear_input_bytes: list[int] = field(default_factory=list)  # of each of those
    changes: list[int] = field(default_factory=list)  # to its card's memory, in bytes


@dataclass
class Record:
    units: list[UnitRecord]
    inputs: list[tuple[str, Life]] = field(default_factory=list)
    outputs: list[tuple[str, Life]] = field(default_factory=list)
    lives: list[Life] = field(default_factory=list)  # of all that the call made
    changes: list[int] = field(default_factory=list)  # if all is on one card
    convolution_bytes: list[int] = field(default_factory=list)


def record(model: nn.Module, units: Units, method: str, arguments: dict[str, Any]) -> Record:
    recorder = _Recorder(model, len(units))
    for name, value in arguments.items():
        recorder.record.inputs += [(name, recorder.add(t, None)) for t in tensors_in(value)]
    with torch.no_grad(), recorder.watching(model, units):
        output = getattr(model, method)(**arguments)
    recorder.finish(output)
    return recorder.record


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, unit_count: int) -> None:
        super().__init__()
        self.record = Record([UnitRecord() for _ in range(unit_count)])
        self._weights = {_address(t) for t in (*model.parameters(), *model.buffers())}
        self._alive: dict[int, Life] = {}
        self._inside: int | None = None  # the unit whose module is being called
        self._time: float = 0
        self._roundable: set[int] = set()  # the weights of those layers

    @contextlib.contextmanager
    def watching(self, model: nn.Module, units: Units) -> Iterator[None]:
        unit_of = {
            path: index
            for index, unit in enumerate(units)
            for piece in unit
            for path in piece.paths
        }
        for unit in units:  # of a text encoder, which has no blocks, all
            for piece in [piece for piece in unit if piece.is_block] or unit:
                layers = (m for path in piece.paths for m in model.get_submodule(path).modules())
                self._roundable |= {_address(m.weight) for m in layers if isinstance(m, nn.Linear)}
        parents = {path.rsplit(".", depth)[0] for path in unit_of for depth in (1, 2)}
        with contextlib.ExitStack() as stack:
            for path in parents | unit_of.keys():
                module, before = model.get_submodule(path), self._fetch
                if path in unit_of:
                    before = functools.partial(self._enter, unit_of[path])
                    stack.enter_context(module.register_forward_hook(self._leave))
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(operations.fused(self._run_fused))
            stack.enter_context(self)
            yield

    def finish(self, output: Any) -> None:
        for name, value in output.items():
            for tensor in tensors_in(getattr(value, "parameters", value)):  # of a distribution
                self.record.outputs.append((name, self._alive[_address(tensor)]))
        for life in self._alive.values():
            life.died = self._time
        self._alive.clear()

    def add(self, tensor: torch.Tensor, maker: int | None) -> Life:
        storage = tensor.untyped_storage()
        life = self._alive[storage._cdata] = Life(storage.nbytes(), maker, self._time)
        weakref.finalize(storage, self._free, storage._cdata).atexit = False
        self.record.changes.append(life.size_bytes)
        if maker is not None:
            self.record.lives.append(life)
            if self._time == maker:
                self.record.units[maker].changes.append(life.size_bytes)
        return life

    def _free(self, address: int) -> None:
        if not (life := self._alive.pop(address, None)):
            return
        life.died, unit = self._time, int(self._time)
        self.record.changes.append(-life.size_bytes)
        if unit == self._time == life.maker:
            self.record.units[unit].changes.append(-life.size_bytes)
        elif unit == self._time and unit in life.arrivals:
            self.record.units[unit].changes.append(-min(life.size_bytes, life.copied_bytes))

    def _lives(self, value: Any) -> Iterator[tuple[torch.Tensor, Life]]:
        for tensor in tensors_in(value):
            if life := self._alive.get(_address(tensor)):
                yield tensor, life

    def _fetch(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Routing sends a block's arguments to its units' cards as the block starts."""
        for _, life in self._lives((args, kwargs)):
            life.fetched = int(self._time) + 1

    def _enter(self, unit: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._inside = unit
        self._run_on(unit, (args, kwargs))

    def _leave(self, *_: Any) -> None:
        self._inside = None

    def _run_on(self, unit: int, arguments: Any) -> None:
        self._time = unit if unit >= self._time else int(self._time) + BETWEEN
        for tensor, life in self._lives(arguments):
            if life.maker != unit:
                life.arrivals.setdefault(unit, min(life.fetched or int(life.born) + 1, self._time))
                life.views[tensor.storage_offset(), tensor.shape] = tensor.nbytes

    def _unit_between_modules(self, arguments: Any) -> int:
        """Such an operation runs where its operands are. A join runs with the unit it feeds."""
        makers = {life.maker for _, life in self._lives(arguments) if life.maker is not None}
        if len(makers) > 1:
            return min(max(makers) + 1, len(self.record.units) - 1)
        return makers.pop() if makers else int(self._time)

    def _run_fused(self, operation: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        with _disable_current_modes():
            return self.__torch_dispatch__(operation, (), args, kwargs)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.is_view or operation is operations.aten._unsafe_view.default:
            return operation(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        if tensors and not any(tensor.is_meta for tensor in tensors):
            if (result := _on_values(operation, args, kwargs)) is not None:
                return result
        elif operation not in operations.INDEXING:
            args, kwargs = map_tensors(lambda t: t.to("meta") if t.dim() else t, (args, kwargs))
        if (unit := self._inside) is None:
            unit = self._unit_between_modules((args, kwargs))
            self._run_on(unit, (args, kwargs))
        result, flops = operations.run_on_shapes(operation, args, kwargs)
        for tensor in tensors_in(result):
            address = _address(tensor)
            if tensor.is_meta and address not in self._alive and address not in self._weights:
                self.add(tensor, unit)
        counted = self.record.units[unit]
        counted.flops += flops
        counted.attention_flops += flops if operation is operations.ATTENTION else 0
        if operations.has_kernel(operation) and operations.is_bound_by_memory(flops, result):
            counted.moved_bytes += operations.touched_bytes(tensors_in((args, kwargs, result)))
        is_linear = flops and operation in _PRODUCTS and _address(args[-1]) in self._roundable
        if is_linear and not operations.is_bound_by_memory(flops, result):
            counted.linear_flops += flops
            counted.linear_input_bytes.append(args[-2].nbytes)
        if operation is operations.aten.convolution.default:
            self.record.convolution_bytes.append(args[0].nbytes + result.nbytes)
        return result


def _on_values(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Masks and ids on the CPU steer a network's code, so moving them keeps their values.

    None for any other tensor that goes to the network's device.
    """
    if kwargs.get("device") != torch.device("meta"):
        return operation(*args, **kwargs)
    if operation is operations.aten._to_copy.default and not args[0].is_floating_point():
        return operation(*args, **kwargs | {"device": args[0].device})
    return None


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata
