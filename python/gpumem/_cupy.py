"""CuPy's allocator."""

import ctypes
import gc

import cupy

from . import _library
from ._errors import Error


class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """CuPy's error, with gpumem's explanation."""

    def __init__(self, size: int, explanation: str) -> None:
        super().__init__(size, 0)
        self.args = (explanation,)
        self._size = size

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return type(self), (self._size, self.args[0])


class _Buffer:
    """Frees its memory when the last array over it goes."""

    __slots__ = ("address", "functions", "handle", "stream")

    def __init__(self, library: _library.Library, address: int, handle: _library.Stream, stream: object) -> None:
        self.functions, self.address, self.handle, self.stream = library.functions, address, handle, stream

    def __del__(self) -> None:
        self.functions["free_quickly"](self.address)
        if self.stream is not None:  # it exists, since we hold it, so the memory can be reused at once
            self.functions["stream_retire"](self.handle)


def _allocate(size: int) -> cupy.cuda.MemoryPointer:
    library, stream, device = _library.load(), cupy.cuda.get_current_stream(), cupy.cuda.runtime.getDevice()
    # CuPy destroys a stream as soon as nothing refers to it.
    handle = _library.Stream(stream.ptr, device, _library.STREAM_FLEETING if stream.ptr else 0)
    address = ctypes.c_void_p()
    status = library.functions["alloc"](handle, size, 0, 0, address)
    if status == _library.ERROR_OUT_OF_MEMORY:
        gc.collect()  # as CuPy's own pool does
        status = library.functions["alloc"](handle, size, 0, 0, address)
    if status == _library.ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(size, library.last_error())
    if status:
        raise Error(library.last_error())
    if not address.value:
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(0), 0)
    owned = stream.ptr and not isinstance(stream, cupy.cuda.ExternalStream)
    buffer = _Buffer(library, address.value, handle, stream if owned else None)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address.value, size, buffer, device), 0)


def install() -> None:
    """Makes gpumem the allocator of arrays made from now on."""
    cupy.cuda.set_allocator(_allocate)
