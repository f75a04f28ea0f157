"""Runs PyTorch and CuPy on gpumem, a CUDA memory allocator.

Start a program with ``gpumem run python train.py``, set ``GPUMEM=1``, or call `install` before CUDA is first used.
"""

import importlib
import os
from typing import TYPE_CHECKING

from . import _children, _imports
from ._errors import Error, OutOfMemoryError

__version__ = "0.2.0"

# The rest is imported on use, since every child process imports this module as it starts.
if TYPE_CHECKING:
    from ._elastic import Budget, Elastic, budget, elastic
    from ._pool import Pool
    from ._sleep import Slept, sleep, wake
    from ._spill import no_spill, set_spill

_HOMES = {"._elastic": ("Budget", "Elastic", "budget", "elastic"), "._pool": ("Pool",), "._sleep": ("Slept", "sleep", "wake")}
_HOMES["._spill"] = ("no_spill", "set_spill")

__all__ = ["Budget", "Elastic", "Error", "OutOfMemoryError", "Pool", "Slept", "budget", "elastic", "install", "memory"]
__all__ += ["no_spill", "save_snapshot", "set_headroom", "set_limit", "set_spill", "sleep", "trim", "wake"]


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(home, __name__), name)
    raise AttributeError(f"module 'gpumem' has no attribute {name!r}")


def install() -> None:
    """Makes gpumem the allocator of PyTorch and CuPy, here and in child processes.

    If PyTorch or CuPy is not imported yet, gpumem waits for that import. Raises `Error` if PyTorch has
    already started CUDA, or cannot be served. A second call does nothing.
    """
    _imports.after_import("torch", "._torch")
    _imports.after_import("cupy", "._cupy")
    _imports.after_import("torch_memory_saver", "._memory_saver")
    _children.prepare()


def _install_from_environment() -> None:
    """gpumem.pth calls this as Python starts, if GPUMEM is set. An error here would stop no program, so it prints a line instead."""
    if os.environ[_children.SWITCH] == "1":
        install()
    else:
        from ._torch_settings import say

        say(f"staying off, since GPUMEM must be 1 or 0 and is {os.environ[_children.SWITCH]!r}")


def set_limit(size: int | None, device: int = 0) -> None:
    """Bounds the bytes that PyTorch and CuPy reserve together on a device. None lifts the bound."""
    from . import _library

    _library.load().call("set_limit", device, 0 if size is None else _library.checked_size(size, "a limit"))


def set_headroom(size: int, device: int = 0) -> None:
    """Keeps so many bytes of a device free for cuBLAS, NCCL or another process. Idle memory goes now if that is needed."""
    from . import _library

    _library.load().call("set_headroom", device, _library.checked_size(size, "a headroom", least=0))


def memory(device: int = 0) -> dict[str, int]:
    """Returns the bytes that are live and reserved on a device, their peaks, and the limit or 0.

    While spill is allowed or holds memory, it also has the bytes of tensors that are on the host, and all that spill holds there.
    """
    from . import _library

    stats, spill = _library.load().stats(device), _library.SpillStats()
    _library.load().call("spill_stats", device, spill)
    on_host = {"spilled": spill.spilled, "host": spill.reserved, "peak_host": spill.peak_reserved}
    return {
        "live": stats.all.bytes.current,
        "peak_live": stats.all.bytes.peak,
        "reserved": stats.reserved,
        "peak_reserved": stats.peak_reserved,
        "limit": stats.limit,
        **(on_host if spill.limit or spill.peak_reserved else {}),
    }


def trim(device: int = 0) -> None:
    """Waits for the device, and gives idle memory back to the driver, with the host memory that a wake has left."""
    from . import _library

    library = _library.load()
    # A wait would make a context on a device that is not in use, and is impossible during a capture.
    if library.stats(device).reserved and library.functions["synchronize"](device) not in (0, _library.ERROR_CAPTURE):
        raise Error(library.last_error())
    library.call("trim", device, None, 0)
    library.call("set_host_cache", 0)


def save_snapshot(path: str | os.PathLike[str]) -> None:
    """Writes where every byte is to a JSON file, for ``gpumem snapshot``. It has Python's stacks while PyTorch records them."""
    from . import _snapshot

    _snapshot.save(path)
