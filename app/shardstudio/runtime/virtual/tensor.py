"""A tensor that reports ``vgpu:N``, and how operations on it run."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from shardstudio.runtime.kernels import INT8_LINEAR
from shardstudio.runtime.operations import (
    INDEXING,
    LINEAR,
    aten,
    flop_formula,
    has_kernel,
    run_on_shapes,
)
from shardstudio.runtime.virtual import launches, streams
from shardstudio.runtime.virtual.machine import machine
from shardstudio.runtime.virtual.streams import Accesses

DEVICE_TYPE = "vgpu"
# In elements. Smaller tensors keep their values, which schedulers and tokenizers depend on.
WEIGHTLESS_FROM = 2**20

_CPU, _META, _STRIDED = torch.device("cpu"), torch.device("meta"), torch.strided
_make_wrapper: Any = torch.Tensor._make_wrapper_subclass
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}  # for the card
# By address, as the dispatcher hands a generator on in a new Python object.
_generators: weakref.WeakValueDictionary[int, "Generator"] = weakref.WeakValueDictionary()


class Generator(torch.Generator):
    """Stands for a GPU's generator: only tensors on a virtual GPU may draw from it."""

    def __init__(self) -> None:
        _generators[self._cdata] = self  # type: ignore[attr-defined]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(DEVICE_TYPE, 0)


class VirtualTensor(torch.Tensor):
    host: torch.Tensor  # the values, or a meta tensor when weightless
    accesses: Accesses
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: torch.Tensor, index: int | None = None, /, **options: Any) -> Any:
        if index is None:  # accelerate rebuilds a parameter as type(old)(value, **vars(old))
            return torch.nn.Parameter(host, options.get("requires_grad", True))
        return _wrapper(host, _device(index), machine.charge(host.untyped_storage(), index), cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]
        self.host, self.accesses = value.host, value.accesses

    def record_stream(self, stream: Any) -> None:
        self.accesses.recorded += (stream,)

    def data_ptr(self) -> int:
        return self.host.data_ptr() or self.host.untyped_storage()._cdata

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.host.untyped_storage()

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        return self.detach().cpu().numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"VirtualTensor({self.host!r}, device='{self.device}')"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        traits = _traits(func)
        base = args[0] if traits.is_view else None
        if not isinstance(base, VirtualTensor):
            return _run(func, traits, args, kwargs or {})
        if traits.may_copy:  # as `to` does, which arrives whole only in inference mode
            return func.decompose(*args, **(kwargs or {}))
        # Half of all operations are views, which need no check and launch nothing.
        views = traits.call(*_unwrapped(args, []), **(kwargs or {}))
        if isinstance(views, torch.Tensor):
            return _wrapper(views, base.device, base.accesses)
        return [_wrapper(view, base.device, base.accesses) for view in views]


def _wrapper(host: torch.Tensor, device: Any, accesses: Accesses, cls: Any = VirtualTensor) -> Any:
    # By position, as torch parses keywords slowly.
    tensor: Any = _make_wrapper(
        cls, host.shape, host.stride(), host.storage_offset(), None, host.dtype, _STRIDED, device
    )
    tensor.host, tensor.accesses = host, accesses
    return tensor


@functools.cache
def _device(index: int) -> torch.device:
    return torch.device(DEVICE_TYPE, index)


class _Traits(NamedTuple):
    call: Callable[..., Any]
    copies: Callable[..., Any] | None  # what runs in its place, as it may join two devices
    is_view: bool
    writes_first: bool  # into its first argument
    has_kernel: bool
    flops: Callable[..., int] | None
    waits: bool
    may_copy: bool  # though it counts as a view


@functools.cache
def _traits(func: Any) -> _Traits:
    writes_first = func._schema.is_mutable and func._schema.arguments[0].is_write
    waits = func.overloadpacket in _WAITING
    copies: Any = {aten.copy_.default: copy, aten._to_copy.default: to_copy}.get(func)
    may_copy = func.overloadpacket in (aten.to, aten.reshape, aten.contiguous, aten.flatten)
    kernel, flops = has_kernel(func), flop_formula(func)
    return _Traits(func._op, copies, func.is_view, writes_first, kernel, flops, waits, may_copy)


class PinnedTensor(torch.Tensor):
    """Pinned host memory. It can be viewed, filled from the host, and sent to a card."""

    host: torch.Tensor
    accesses: Accesses
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: torch.Tensor, accesses: Accesses) -> Any:
        return _wrapper(host, host.device, accesses, cls)

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not func.is_view:
            return run(func, *args, **(kwargs or {}))
        return cls(func(args[0].host, *args[1:], **(kwargs or {})), args[0].accesses)


def pinned(buffer: torch.Tensor) -> torch.Tensor:
    if not machine.can_pin:
        raise RuntimeError("vgpu error: the host refuses to pin memory")
    return PinnedTensor(buffer, Accesses(None))


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """In one step where torch would only add views round its product, and take four."""
    if x.is_contiguous() and weight.dim() == 2 and x.dim() > 1:
        return run(LINEAR, x, weight, bias)
    return LINEAR.decompose(x, weight, bias)


def run(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Run one aten operation whose inputs or output are on a virtual GPU."""
    return _run(func, _traits(func), args, kwargs)


def _run(func: Any, traits: _Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    if traits.copies:
        return traits.copies(*args, **kwargs)
    tensors: list[torch.Tensor] = []
    args = _unwrapped(args, tensors)
    if kwargs:
        kwargs = dict(zip(kwargs, _unwrapped(kwargs.values(), tensors), strict=True))
    device = _common_device(func, tensors)
    weightless = machine.weightless and _loses_its_values(func, args, tensors)
    if kwargs:
        device = _named_device(args, kwargs, weightless) or device
    if device is None or device.type != DEVICE_TYPE:
        return func(*args, **kwargs)

    index = device.index
    if func is INT8_LINEAR:  # a kernel of its own first rounds the inputs
        narrow = torch.empty(tensors[0].shape, dtype=torch.int8, device=device)
        launches.kernel(index, aten.copy_.default, tensors[:1], [narrow])
        tensors[0] = narrow
    out = _run_on_shapes(func, args, kwargs) if weightless else traits.call(*args, **kwargs)
    flops = 0
    if traits.flops:
        flops = traits.flops(*args, **kwargs, out_val=out)
        machine.card(index).flops += flops
    if traits.writes_first and isinstance(out, torch.Tensor):
        launches.kernel(index, func, tensors, tensors[:1], flops)
        return tensors[0]
    made: list[torch.Tensor] = []
    out = _wrapped(out, device, machine.weightless and not traits.is_view, made)
    if traits.has_kernel:
        launches.kernel(index, func, tensors, made, flops)
    if traits.waits:
        streams.current(index).synchronize()
    return out


def _named_device(args: Any, kwargs: dict[str, Any], weightless: bool) -> torch.device | None:
    """For a virtual GPU, it leaves in ``kwargs`` the device that will hold the values."""
    if kwargs.get("generator") is not None and kwargs["generator"]._cdata not in _generators:
        raise RuntimeError(f"Expected a '{DEVICE_TYPE}' device type for generator but found 'cpu'")
    if (device := kwargs.get("device")) is None or device.type != DEVICE_TYPE:
        return device
    shape = args[0] if args and isinstance(args[0], (list, tuple)) else ()
    kwargs["device"] = _META if weightless else _storage_device(shape)
    return _device(device.index or 0)


def _wrapped(value: Any, device: torch.device, drops_large: bool, made: list[torch.Tensor]) -> Any:
    """A result with each tensor on the card, and added to ``made``."""
    if isinstance(value, torch.Tensor):
        if drops_large and value.numel() >= WEIGHTLESS_FROM:
            value = _meta(value)
        value = _wrapper(value, device, machine.charge(value.untyped_storage(), device.index))
        made.append(value)
    elif isinstance(value, (list, tuple)):
        return type(value)([_wrapped(item, device, drops_large, made) for item in value])
    return value


def _unwrapped(values: Iterable[Any], tensors: list[torch.Tensor], change: Any = None) -> list[Any]:
    """Each tensor is added to ``tensors``, and gives way to its values or to ``change`` of it."""
    plain = []
    for value in values:
        if type(value) is list:
            value = _unwrapped(value, tensors, change)
        elif type(value) is not int and isinstance(value, torch.Tensor):
            tensors.append(value)
            value = change(value) if change else getattr(value, "host", value)
        plain.append(value)
    return plain


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if source.is_meta and not target.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    sender, receiver = source.device, target.device
    if sender != receiver:
        machine.copied_bytes[str(sender), str(receiver)] += target.nbytes
    launches.copy(target, source, non_blocking)
    written, read = _host(target), _host(source)
    # What passes through pinned memory in large parts is on its way to being dropped.
    is_passing = type(target) is PinnedTensor and _storage_device(target.shape) is _META
    if written.is_meta or is_passing:
        return target
    if read.is_meta or (sender.index, receiver.index) in machine.corrupt_links:
        written.zero_()
    else:
        written.copy_(read)
    return target


def to_copy(
    source: torch.Tensor, *, dtype: Any = None, device: Any = None, **options: Any
) -> torch.Tensor:
    device = torch.device(device or source.device)
    virtual = device.type == DEVICE_TYPE
    out = torch.empty_like(
        _host(source),
        dtype=dtype,
        device=_storage_device(source.shape) if virtual else device,
        memory_format=options.get("memory_format") or torch.preserve_format,
    )
    if device.type == "meta":
        return out
    target = VirtualTensor(out, device.index or 0) if virtual else out
    return copy(target, source, bool(options.get("non_blocking")))


def _common_device(func: Any, tensors: list[torch.Tensor]) -> torch.device | None:
    """CUDA's rule: one device an operation, except for CPU scalars and CPU indices."""
    found = None
    for position, tensor in enumerate(tensors):
        if tensor.is_cpu and (
            tensor.dim() == 0 or (position and func in INDEXING and not tensor.is_floating_point())
        ):
            continue
        if found is not None and tensor.device != found:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{found} and {tensor.device}! (in {func})"
            )
        found = tensor.device
    return found


def _loses_its_values(func: Any, args: Any, tensors: list[torch.Tensor]) -> bool:
    return any(_host(tensor).is_meta for tensor in tensors) or _is_slow_on_small_inputs(func, args)


def _is_slow_on_small_inputs(func: Any, args: Any) -> bool:
    """These can take seconds in half precision on a CPU, for values that are then dropped."""
    if func is LINEAR:
        return args[0].shape[:-1].numel() * len(args[1]) >= WEIGHTLESS_FROM
    if func is aten.addmm.default or func is aten.mm.default or func is aten.bmm.default:
        return args[-2].shape[:-1].numel() * args[-1].shape[-1] >= WEIGHTLESS_FROM
    return func is aten.convolution.default


def _run_on_shapes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is aten.all.default:  # so that a check for finite values passes
        return torch.tensor(True)
    indices, args = args[1:2], _unwrapped(args, [], _meta)
    if func in INDEXING:
        args[1:2] = indices
    kwargs = dict(zip(kwargs, _unwrapped(kwargs.values(), [], _meta), strict=True))
    if func.is_view or func is aten._unsafe_view.default:
        return func(*args, **kwargs)
    return run_on_shapes(func, args, kwargs)[0]


def _host(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "host", tensor)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _storage_device(shape: Any) -> torch.device:
    return _META if machine.weightless and math.prod(shape) >= WEIGHTLESS_FROM else _CPU
