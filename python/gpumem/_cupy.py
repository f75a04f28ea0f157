"""Installs gpumem in CuPy."""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import Any

import cupy

from . import _cupy_native, _cupy_patch, _cupy_peers, _cupy_pool, _library, _sleep

_runtime = cupy.cuda.runtime


def _report_device_waits() -> None:
    """Lets gpumem make the script's waits for a whole device, after which freed memory may pass between streams.

    The original call follows. It finds little left to wait for, and raises CuPy's own error if there is one.
    """
    synchronize_device, synchronize_current = cupy.cuda.Device.synchronize, _runtime.deviceSynchronize

    def wait(device: int) -> None:
        if device in _cupy_pool.ids:
            _library.load().functions["synchronize"](device)

    @functools.wraps(synchronize_device)
    def method(self: cupy.cuda.Device) -> None:
        wait(self.id)
        synchronize_device(self)

    @functools.wraps(synchronize_current)
    def function() -> None:
        wait(_runtime.getDevice())
        synchronize_current()

    _cupy_patch.set_method(cupy.cuda.Device, method)
    _cupy_patch.set_runtime_function(function)


def _report_captures(pool: _cupy_pool.Pool) -> None:
    """Tells gpumem when a capture is open, so that a shortage on another thread does not break it."""
    streams = cupy.cuda.stream._BaseStream
    begin, end = streams.begin_capture, streams.end_capture

    def describe(stream: cupy.cuda.Stream) -> _library.Stream:
        device = stream.device_id if stream.device_id >= 0 else _runtime.getDevice()
        described: _library.Stream = _cupy_native.describe(stream.ptr, device)
        return described

    @functools.wraps(begin)
    def begin_capture(self: cupy.cuda.Stream, mode: int | None = None) -> None:
        pool._open()  # first, since a capture forbids some of the calls that this makes
        begin(self, mode)
        # A request for no bytes only names the stream. The capture has begun, so a failure here must not be raised.
        _library.load().functions["alloc"](describe(self), 0, 0, 0, ctypes.c_void_p())

    @functools.wraps(end)
    def end_capture(self: cupy.cuda.Stream) -> cupy.cuda.Graph:
        try:
            return end(self)
        finally:
            _library.load().functions["stream_retire"](describe(self))

    streams.begin_capture, streams.end_capture = begin_capture, end_capture


def _guard_launches() -> None:
    """A launch over memory that is asleep would end the context. gpumem cannot read CuPy's graphs, so any sleep counts."""
    original = cupy.cuda.Graph.launch

    @functools.wraps(original)
    def launch(self: cupy.cuda.Graph, stream: cupy.cuda.Stream | None = None) -> None:
        _sleep.check_graph(0)
        original(self, stream)

    _cupy_patch.set_method(cupy.cuda.Graph, launch)


def install() -> None:
    """Makes gpumem serve CuPy's default pool from now on. It makes no CUDA call, and does not start the library."""
    pool = cupy.get_default_memory_pool()
    if isinstance(pool, _cupy_pool.Pool):
        return
    pool_is_in_use = cupy.cuda.get_allocator() == pool.malloc
    _cupy_patch.set_class(pool, _cupy_pool.Pool)
    _report_device_waits()
    _report_captures(pool)
    _guard_launches()
    _cupy_peers.install()
    if pool_is_in_use:
        cupy.cuda.set_allocator(pool.malloc)
    else:
        warnings.warn(
            "gpumem: CuPy keeps the allocator that was set earlier; "
            "to use gpumem, call cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)",
            stacklevel=1,
        )


def current_device() -> int:
    return int(_runtime.getDevice())


def route_to(device: int, pool: int) -> contextlib.AbstractContextManager[object]:
    """Sends this thread's arrays on a device to one of gpumem's pools."""
    outer, default = cupy.cuda.get_allocator(), cupy.get_default_memory_pool()

    def malloc(size: int) -> cupy.cuda.MemoryPointer:
        return default._malloc_slowly(size, pool) if _runtime.getDevice() == device else outer(size)

    route: contextlib.AbstractContextManager[object] = cupy.cuda.using_allocator(malloc)
    return route


def prepare_sleep() -> int:
    """Returns the bytes of the current device's arrays from before gpumem was installed."""
    return int(cupy.cuda.MemoryPool.total_bytes(cupy.get_default_memory_pool())) if _cupy_pool.ids else 0


def wrap(allocate: Callable[[int], Any], shape: tuple[int, ...], dtype: object) -> object:
    """Returns an array over a buffer that `allocate` makes for an item's size."""
    buffer = allocate(cupy.dtype(dtype).itemsize)
    memory = cupy.cuda.UnownedMemory(buffer.address, buffer.size, buffer, buffer.device)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))
