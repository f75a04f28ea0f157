"""The parts of gpumem.h that Python calls."""

import ctypes
import functools
import operator
import re
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

from ._errors import Error, OutOfMemoryError

FOLDER = Path(__file__).parent / "lib"

VERSION = 2
ERROR_OUT_OF_MEMORY = 1
ERROR_CAPTURE = 5
ERROR_WOULD_SPILL = 15
POOL_EAGER = 0
POOL_PLAIN = 1
POOL_SLEEPABLE = 3
POOL_READ_ONLY = 4
FORMAT_JSON = 0
STREAM_UNDECLARED_USES = 4
NO_BOUND = 2**63 - 1

_REINSTALL = "install the wheel, or run `make python` in the checkout"


class Stream(ctypes.Structure):
    """gpumem_stream"""

    _fields_ = (("handle", c_size_t), ("device", c_int32), ("flags", c_uint32))


class _Counter(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in ("current", "peak", "added", "removed"))


class _Tally(ctypes.Structure):
    _fields_ = tuple((name, _Counter) for name in ("buffers", "bytes", "requested_bytes"))


class Stats(ctypes.Structure):
    """gpumem_stats"""

    _fields_ = (
        *((name, _Tally) for name in ("all", "small", "large")),
        *((name, c_int64) for name in ("reserved", "peak_reserved", "pending", "held", "limit", "failures", "retries")),
    )


class PoolUsage(ctypes.Structure):
    """gpumem_pool_usage"""

    _fields_ = tuple((name, c_int64) for name in ("live", "reserved", "live_limit"))


class Slept(ctypes.Structure):
    """gpumem_slept"""

    _fields_ = tuple((name, c_int64) for name in ("released", "saved", "plain", "shared", "registered"))


class SpillStats(ctypes.Structure):
    """gpumem_spill_stats"""

    _fields_ = tuple((name, c_int64) for name in ("spilled", "reserved", "peak_reserved", "limit", "spills"))


_PROTOTYPES = {
    "last_error": ctypes.CFUNCTYPE(c_char_p),
    "open": ctypes.CFUNCTYPE(c_int, c_void_p),
    "alloc": ctypes.CFUNCTYPE(c_int, Stream, c_size_t, c_uint64, c_uint64, POINTER(c_void_p)),
    "free_quickly": ctypes.CFUNCTYPE(None, c_void_p),
    "try_alloc": ctypes.CFUNCTYPE(c_void_p, Stream, c_size_t, c_uint64),
    "try_free": ctypes.CFUNCTYPE(c_int32, c_void_p),
    "stream_retire": ctypes.CFUNCTYPE(c_int, Stream),
    "add_peer": ctypes.CFUNCTYPE(c_int, c_int32, c_int32),
    "pool_open": ctypes.CFUNCTYPE(c_int, c_int32, c_char_p, c_int, POINTER(c_uint64)),
    "set_limit": ctypes.CFUNCTYPE(c_int, c_int32, c_int64),
    "trim": ctypes.CFUNCTYPE(c_int, c_int32, c_char_p, c_uint64),
    "stats": ctypes.CFUNCTYPE(c_int, c_int32, POINTER(Stats)),
    "set_history": ctypes.CFUNCTYPE(c_int, c_size_t),
    "snapshot_save": ctypes.CFUNCTYPE(c_int, c_char_p, c_int),
    "synchronize": ctypes.CFUNCTYPE(c_int, c_int32),
    "pool_usage": ctypes.CFUNCTYPE(c_int, c_uint64, POINTER(PoolUsage)),
    "pool_free_blocks": ctypes.CFUNCTYPE(c_int, c_uint64, POINTER(c_int64)),
    "pool_set_live_limit": ctypes.CFUNCTYPE(c_int, c_uint64, c_int64),
    "trim_for": ctypes.CFUNCTYPE(c_int, c_uint64, c_uint64),
    "pool_close": ctypes.CFUNCTYPE(c_int, c_uint64),
    "pool_sleep": ctypes.CFUNCTYPE(c_int, c_uint64, c_int32),
    "pool_wake": ctypes.CFUNCTYPE(c_int, c_uint64),
    "sleep": ctypes.CFUNCTYPE(c_int, POINTER(c_uint64), c_size_t, POINTER(Slept)),
    "wake": ctypes.CFUNCTYPE(c_int, POINTER(c_uint64), c_size_t),
    "graph_check": ctypes.CFUNCTYPE(c_int, c_uint64),
    "set_host_cache": ctypes.CFUNCTYPE(c_int, c_int64),
    "set_headroom": ctypes.CFUNCTYPE(c_int, c_int32, c_int64),
    "budget_begin": ctypes.CFUNCTYPE(c_int, c_int32),
    "budget_end": ctypes.CFUNCTYPE(c_int, c_int32, POINTER(c_int64)),
    "set_spill": ctypes.CFUNCTYPE(c_int, c_int64),
    "pause_spill": ctypes.CFUNCTYPE(c_int, c_int32),
    "alloc_spilling": ctypes.CFUNCTYPE(c_int, Stream, c_size_t, c_uint64, c_uint64, c_char_p, POINTER(c_void_p)),
    "spill_stats": ctypes.CFUNCTYPE(c_int, c_int32, POINTER(SpillStats)),
    "elastic_alloc": ctypes.CFUNCTYPE(c_int, Stream, c_int64, c_uint64, POINTER(c_void_p)),
    "elastic_back": ctypes.CFUNCTYPE(c_int, c_void_p, Stream, c_int64, c_int64),
    "elastic_give_back": ctypes.CFUNCTYPE(c_int, c_void_p, c_int64, c_int64),
}


def checked_size(size: int, what: str, least: int = 1) -> int:
    """Returns a number of bytes that ctypes will not cut short."""
    if not least <= operator.index(size) <= NO_BOUND:
        raise ValueError(f"{what} of {size} bytes")
    return size


def path(name: str = "libgpumem.so") -> Path:
    """Returns where one of the package's compiled files is."""
    library = FOLDER / name
    if not library.exists():
        raise Error(f"gpumem: {library} is missing; {_REINSTALL}")
    return library


class Library:
    """The table of functions, opened."""

    def __init__(self) -> None:
        get_api = ctypes.CDLL(str(path())).gpumem_get_api
        get_api.restype = POINTER(c_void_p)
        table = get_api(VERSION)
        if not table:
            raise Error(f"gpumem: {path()} is older than this package; {_REINSTALL}")
        _, members = (FOLDER / "gpumem.h").read_text().split("struct gpumem_api {")
        names = re.findall(r"\(\*(\w+)\)\(", members)
        self.functions: dict[str, Callable[..., int]] = {
            name: prototype(table[1 + names.index(name)])  # the version comes first
            for name, prototype in _PROTOTYPES.items()
        }
        self.call("open", None)

    def last_error(self) -> str:
        """Returns the message of this thread's latest failed call."""
        message: object = self.functions["last_error"]()
        assert isinstance(message, bytes)
        return message.decode(errors="replace")

    def call(self, name: str, *arguments: object) -> None:
        """Calls a function, and raises `Error` if it fails."""
        if status := self.functions[name](*arguments):
            raise (OutOfMemoryError if status == ERROR_OUT_OF_MEMORY else Error)(self.last_error())

    def stats(self, device: int) -> Stats:
        """Returns a device's counters. It makes no context there."""
        stats = Stats()
        self.call("stats", device, stats)
        return stats


@functools.cache
def load() -> Library:
    """Starts the library, which a forked child then cannot use."""
    return Library()
