"""CuPy's default memory pool, served by a gpumem pool named "cupy" on each device.

The separate pool keeps CuPy's counts and limit apart from PyTorch's. Idle memory still passes between the two libraries.
"""

import ctypes
import gc
import operator
import sys
import threading
import time

import cupy

from . import _cupy_native, _cupy_peers, _library, _report, _spill
from ._cupy_memory import Memory, OutOfMemoryError, call_hooks, fields_offset
from ._errors import Error

_HUGE = 1 << 62  # more than any device has, yet within the C interface's integers

_get_device = cupy.cuda.runtime.getDevice
_get_hooks = cupy.cuda.memory_hook.get_memory_hooks

# The id of gpumem's pool on each device where CuPy has allocated. A pool is opened only then, since opening creates a CUDA context.
ids: dict[int, int] = {}
_lock = threading.RLock()  # keeps a new limit from being missed by a pool that is being opened

# Before an array spills, we collect garbage in the hope of making room. But a step can spill hundreds of arrays, and a collection
# takes milliseconds. So after a collection that did not help, spills skip collecting until this time.
_next_collection = 0.0


def _usage() -> _library.PoolUsage:
    usage = _library.PoolUsage()
    if pool := ids.get(_get_device()):
        _library.load().call("pool_usage", pool, usage)
    return usage


class Pool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """The class that CuPy's default pool is changed into. Each method concerns the current device.

    The base class still checks and keeps the limit, reads CUPY_GPU_MEMORY_LIMIT, and holds the
    arrays that were made before gpumem was installed. _cupy_native.c supplies the method `malloc`.
    """

    __slots__ = ()

    def _open(self) -> None:
        """Opens gpumem's pool, unless it is open."""
        device = _get_device()
        with _lock:
            if device not in ids:
                # CuPy copies between devices with cudaMemcpy, which needs peer access if the memory is mapped pages.
                kind = _library.POOL_EAGER if _cupy_peers.all_can_reach(device) else _library.POOL_PLAIN
                library, pool = _library.load(), ctypes.c_uint64()
                library.call("pool_open", device, b"cupy", kind, pool)
                calls = ("alloc", "alloc_spilling", "free_quickly", "try_alloc", "try_free")
                _cupy_native.connect(*(library.functions[name] for name in calls))
                self._pass_limit_to(pool.value)
                _cupy_peers.connect(device)
                ids[device] = pool.value
                if _report.wanted():
                    _report.page()

    def _pass_limit_to(self, pool: int) -> None:
        _library.load().call("pool_set_live_limit", pool, min(self.get_limit(), _HUGE))

    def _malloc_slowly(self, size: int, named: int = 0) -> cupy.cuda.MemoryPointer:
        """The slow path of `malloc`, for memory hooks, unusual sizes, and requests for the gpumem.Pool whose id is `named`."""
        size = operator.index(size)
        if not 0 < size < _HUGE:
            return super().malloc(size)  # a null pointer, or CuPy's own error
        memory: Memory = _cupy_native.new_memory(size)
        hooks, device, address, memory_id = _get_hooks().values(), _get_device(), 0, 0
        call_hooks(hooks, "malloc_preprocess", device_id=device, size=size, mem_size=memory.size)
        try:
            before = _usage().reserved if hooks else 0
            self._recover(memory, _cupy_native.fill(self, memory, named, None), named)
            # The alloc hooks report that the pool has grown. That is known only after the allocation, so both are called now.
            if hooks and (growth := _usage().reserved - before) > 0:
                call_hooks(hooks, "alloc_preprocess", device_id=device, mem_size=growth)
                call_hooks(hooks, "alloc_postprocess", device_id=device, mem_size=growth, mem_ptr=memory.ptr)
            address, memory_id = memory.ptr, id(memory)
        finally:
            call_hooks(hooks, "malloc_postprocess", device_id=device, size=size, mem_size=memory.size, mem_ptr=address, pmem_id=memory_id)
        return cupy.cuda.MemoryPointer(memory, 0)

    def _recover(self, memory: Memory, status: int, named: int = 0) -> None:
        """Handles the status of a first attempt to fill a Memory. If memory was short it tries again, and it raises any final error."""
        global _next_collection
        if status == _library.ERROR_WOULD_SPILL and time.monotonic() < _next_collection:
            status = _cupy_native.fill(self, memory, named, _spill.site())
        if status in (_library.ERROR_OUT_OF_MEMORY, _library.ERROR_WOULD_SPILL):
            began = time.monotonic()
            gc.collect()  # as CuPy's own pool does
            took = time.monotonic() - began
            super().free_all_blocks()
            if (status := _cupy_native.fill(self, memory, named, None)) == _library.ERROR_WOULD_SPILL:
                _next_collection = time.monotonic() + 10 * took
                status = _cupy_native.fill(self, memory, named, _spill.site())
        if status:
            message = _library.load().last_error()
            if status == _library.ERROR_OUT_OF_MEMORY:
                if _report.wanted():
                    _report.page().failed()
                raise OutOfMemoryError(memory.size, self.total_bytes(), self.get_limit(), message)
            raise Error(message)

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        """Bounds the bytes of CuPy's arrays."""
        with _lock:
            super().set_limit(size, fraction)
            if pool := ids.get(_get_device()):
                self._pass_limit_to(pool)

    def free_all_blocks(self, stream: cupy.cuda.Stream | None = None) -> None:
        """Gives all the device's idle memory back to the driver, and not only this pool's.

        Memory that CuPy has freed may have moved to another pool.
        """
        super().free_all_blocks(stream)
        if pool := ids.get(_get_device()):
            _library.load().call("trim_for", pool, 0)

    def n_free_blocks(self) -> int:
        """Counts the pool's blocks that are ready for a new array."""
        count = ctypes.c_int64()
        if pool := ids.get(_get_device()):
            _library.load().call("pool_free_blocks", pool, count)
        return int(super().n_free_blocks() + count.value)

    def used_bytes(self) -> int:
        """Returns the bytes of CuPy's arrays."""
        return int(super().used_bytes() + _usage().live)

    def free_bytes(self) -> int:
        """Returns the bytes that the pool holds and no array uses."""
        usage = _usage()
        return int(super().free_bytes() + usage.reserved - usage.live)

    def total_bytes(self) -> int:
        """Returns the bytes that the pool holds."""
        return int(super().total_bytes() + _usage().reserved)


Pool.malloc, Memory.free = _cupy_native.bind(
    {
        "pool_class": Pool,
        "memory_class": Memory,
        "pointer_class": cupy.cuda.MemoryPointer,
        "get_device": _get_device,
        "get_stream": cupy.cuda.get_current_stream,
        "get_hooks": _get_hooks,
        "pool_ids": ids,
        "fields_offset": fields_offset(),
        "huge": _HUGE,
        # CUPY_CUDA_PER_THREAD_DEFAULT_STREAM decides where CuPy queues the work of stream 0.
        "default_stream": sys.modules["cupy_backends.cuda.stream"].get_default_stream_ptr(),
    }
)
Memory.__del__ = Memory.free
