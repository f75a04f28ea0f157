"""The objects that CuPy gets from an allocation: the memory under an array, or an error."""

import ctypes
import struct
from collections.abc import Iterable

import cupy

from . import _library
from ._errors import Error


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
    """A buffer that is freed when the last array over it is deleted. It replaces CuPy's PooledMemory, which allows no subclass.

    _cupy_native.c makes these objects, and supplies the method `free`.
    """

    identity = "Memory"  # CuPy's word for device memory that is not managed

    # While Python exits, an array can outlive this module's globals, so the class keeps its own references to what a free needs.
    _get_hooks = staticmethod(cupy.cuda.memory_hook.get_memory_hooks)
    _call_hooks = staticmethod(call_hooks)
    _load = staticmethod(_library.load)

    def _free_with_hooks(self, address: int) -> None:
        hooks = self._get_hooks().values()
        arguments = {"device_id": self.device_id, "mem_size": self.size, "mem_ptr": address, "pmem_id": id(self)}
        try:
            self._call_hooks(hooks, "free_preprocess", **arguments)
        finally:
            self._load().functions["free_quickly"](address)
        self._call_hooks(hooks, "free_postprocess", **arguments)


def fields_offset() -> int:
    """Returns the offset of a BaseMemory's fields, and raises an error unless they are laid out as _cupy_native.c expects."""
    sample = cupy.cuda.BaseMemory()
    sample.ptr, sample.size, sample.device_id = 1, 2, 3
    if not ctypes.string_at(id(sample), type(sample).__basicsize__).startswith(struct.pack("PNi", 1, 2, 3), object.__basicsize__):
        raise Error("gpumem: this CuPy's BaseMemory has fields that gpumem does not know; use CuPy 13 or 14")
    return object.__basicsize__
