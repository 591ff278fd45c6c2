"""Two limits that only Windows has: a card's budget, and the commit limit."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any

from shardstudio.units import MIB

_MEMORY_KEY = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"


class _OpenedAdapter(ctypes.Structure):
    """D3DKMT_OPENADAPTERFROMLUID"""

    _fields_ = (("low", c_uint32), ("high", c_uint32), ("handle", c_uint32))


class _VideoMemory(ctypes.Structure):
    """D3DKMT_QUERYVIDEOMEMORYINFO. Zeros ask for this process, and the card's own memory."""

    _fields_ = (
        ("process", c_void_p),
        ("adapter", c_uint32),
        ("segment_group", c_uint32),
        ("budget", c_uint64),
        ("usage_and_reservations", 3 * c_uint64),
        ("physical_adapter", c_uint32),
    )


class _MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX"""

    _fields_ = (
        ("length", c_uint32),
        ("load", c_uint32),
        ("ram", c_uint64),
        ("free_ram", c_uint64),
        ("commit_limit", c_uint64),
        ("commit_room", c_uint64),
        ("address_space", 3 * c_uint64),
    )


def _library(name: str) -> Any:
    """Raises OSError if it is missing, as on any other system."""
    return ctypes.CDLL(f"{name}.dll")


def adapter_of(cuda_index: int) -> int | None:
    """The card's LUID, once CUDA has started. A card in TCC mode has none."""
    device, luid, nodes = ctypes.c_int(), c_uint64(), c_uint32()
    with contextlib.suppress(OSError):
        cuda = _library("nvcuda")
        status = cuda.cuDeviceGet(byref(device), cuda_index)
        if not (status or cuda.cuDeviceGetLuid(byref(luid), byref(nodes), device)):
            return luid.value or None
    return None


def budget_bytes(adapter: int) -> int | None:
    """Past it, the driver moves a process's memory to the host without an error."""
    gdi, opened = _library("gdi32"), _OpenedAdapter(adapter % 2**32, adapter >> 32)
    if gdi.D3DKMTOpenAdapterFromLuid(byref(opened)):
        return None
    memory = _VideoMemory(adapter=opened.handle)
    status = gdi.D3DKMTQueryVideoMemoryInfo(byref(memory))
    gdi.D3DKMTCloseAdapter(byref(c_uint32(opened.handle)))
    return None if status else memory.budget or None


def commit_room_bytes() -> int | None:
    """What can still be committed, once the page files have grown as far as they may."""
    if sys.platform != "win32":
        return None
    import winreg

    status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
    _library("kernel32").GlobalMemoryStatusEx(byref(status))
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _MEMORY_KEY) as key:
            settings, _ = winreg.QueryValueEx(key, "PagingFiles")
        growth = page_file_growth(settings, status.ram, status.commit_limit - status.ram)
    except (OSError, ValueError):
        return None  # a guess could refuse a plan that would run
    return status.commit_room + growth


def page_file_growth(settings: Sequence[str], ram_bytes: int, present_bytes: int) -> int:
    """A setting is a path and its least and most MiB. Windows manages one without sizes."""
    most_bytes = free_bytes = 0
    for path, *sizes in map(str.split, filter(None, settings)):
        drive = os.environ.get("SYSTEMDRIVE", "C:") if path.startswith("?") else path[:2]
        disk = shutil.disk_usage(f"{drive}\\")
        chosen_bytes = int(sizes[-1]) * MIB if sizes else 0
        most_bytes += chosen_bytes or min(3 * ram_bytes, disk.total // 8)
        free_bytes += disk.free
    return max(0, min(most_bytes - present_bytes, free_bytes))
