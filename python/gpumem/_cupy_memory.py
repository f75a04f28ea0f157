"""The objects that CuPy gets from an allocation: the memory under an array, or an error."""

import ctypes
from collections.abc import Callable, Iterable

import cupy

_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """CuPy's error, followed by gpumem's explanation."""

    def __init__(self, size: int, total: int, limit: int, explanation: str) -> None:
        super().__init__(size, total, limit)
        self.args = (f"{self} {explanation}",)
        self._arguments = (size, total, limit, explanation)

    def __reduce__(self) -> tuple[type, tuple[int, int, int, str]]:
        return type(self), self._arguments


def call_hooks(hooks: Iterable[object], method: str, **arguments: int) -> None:
    """Calls a method of each of CuPy's memory hooks."""
    for hook in hooks:
        getattr(hook, method)(**arguments)


class Memory(cupy.cuda.BaseMemory):  # type: ignore[misc]
    """A buffer that is freed when the last array over it goes. CuPy's PooledMemory allows no subclass."""

    identity = "Memory"  # CuPy's word for device memory that is not managed

    # Arrays can outlive this module's names as Python exits.
    _get_hooks = staticmethod(cupy.cuda.memory_hook.get_memory_hooks)

    def __init__(self, address: int, size: int, device: int, free: Callable[[int], object]) -> None:
        self._free = free
        self.ptr, self.size, self.device_id = address, size, device
        # The collector finalizes the objects of a reference cycle in any order. It could free
        # this buffer and then run another object's __del__, which still reads the array.
        _hide_from_collector(self)

    def free(self) -> None:
        """Gives the buffer back now. A second call does nothing."""
        address, self.ptr = self.ptr, 0
        if not address:
            return
        hooks = self._get_hooks()
        if not hooks:
            self._free(address)
            return
        arguments = {"device_id": self.device_id, "mem_size": self.size, "mem_ptr": address, "pmem_id": id(self)}
        try:
            call_hooks(hooks.values(), "free_preprocess", **arguments)
        finally:
            self._free(address)
        call_hooks(hooks.values(), "free_postprocess", **arguments)

    __del__ = free
