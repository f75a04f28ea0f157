"""Sleep and wake."""

import contextlib
import ctypes
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from . import _imports, _library

if TYPE_CHECKING:
    from ._pool import Pool

# Whether any memory may be asleep. While it is False, a graph's replay need not call the library to check.
_any_asleep = False
_lock = threading.RLock()  # held during a sleep or wake, so that another thread cannot clear _any_asleep meanwhile

_REASONS = {
    "plain": "plain pools",
    "shared": "pages shared with other processes",
    "registered": "pools that NCCL may have registered for a graph, which NCCL_GRAPH_REGISTER=0 prevents",
}


class Slept(NamedTuple):
    """What `sleep` has done, in bytes."""

    released: int
    """What went back to the driver."""
    saved: int
    """The pinned host memory that holds the contents."""
    stayed: dict[str, int]
    """What is still on the devices, by the reason."""


def check_graph(graph: int) -> None:
    """Raises an error if a graph's replay would touch memory that is asleep. graph is gpumem's id for it, or 0."""
    if _any_asleep:
        _library.load().call("graph_check", graph)


@contextlib.contextmanager
def changing() -> Iterator[None]:
    """Wraps a call that may put memory to sleep or wake it, and keeps `_any_asleep` up to date."""
    global _any_asleep
    with _lock:
        _any_asleep = True
        try:
            yield
        finally:
            _any_asleep = _library.load().functions["graph_check"](0) != 0


@contextlib.contextmanager
def falling_asleep() -> Iterator[int]:
    """Like `changing`, but also prepares for a sleep. It yields the bytes that PyTorch's and CuPy's own allocators hold."""
    libraries = _imports.libraries()
    with changing():
        # Keep the pinned host memory between sleeps. Unpinning 16 GiB would stall the first step after each wake for 0.3 s, and
        # pinning it again would add 1 s to the next sleep.
        _library.load().call("set_host_cache", _library.NO_BOUND)
        yield sum(library.prepare_sleep() for library in libraries)


def _ids(pools: Iterable["Pool"]) -> tuple[object, int]:
    ids = [pool.id for pool in pools]
    return (ctypes.c_uint64 * len(ids))(*ids), len(ids)


def sleep(*, discard: Iterable["Pool"] = ()) -> Slept:
    """Moves every tensor, array and graph of this process off its GPUs, and keeps their addresses.

    It first waits for the devices. The contents are saved in host memory, except those of the pools in `discard`. During a capture,
    or if the host has no room, it raises an error and changes nothing.

    Until `wake`, a kernel that touches a sleeping tensor destroys the CUDA context, and an allocation or a graph's replay raises an
    error. Tensors can still be deleted.
    """
    slept = _library.Slept()
    with falling_asleep() as elsewhere:
        _library.load().call("sleep", *_ids(discard), slept)
    stayed = {reason: getattr(slept, field) for field, reason in _REASONS.items()}
    stayed["other allocators, such as those of pools that have one of their own or are registered with NCCL"] = elsewhere
    return Slept(slept.released, slept.saved, {reason: size for reason, size in stayed.items() if size})


def wake(*, leave: Iterable["Pool"] = ()) -> None:
    """Brings back all that is asleep, at the same addresses and with the same contents. The pools in `leave` stay asleep.

    If there is no room it raises `OutOfMemoryError`, loses nothing, and can be called again.
    """
    with changing():
        _library.load().call("wake", *_ids(leave))
