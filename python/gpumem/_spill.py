"""Spill to the host."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

from . import _library


def set_spill(size: int | None) -> None:
    """Lets each GPU use so many bytes of the host's memory for tensors that would otherwise fail. None turns that off.

    Kernels are far slower on such a tensor. If the driver refuses host pages, this raises `Error`, or the first
    use of the GPU does.
    """
    _library.load().call("set_spill", 0 if size is None else _library.checked_size(size, "a spill", least=0))


@contextlib.contextmanager
def no_spill() -> Iterator[None]:
    """Makes a tensor that does not fit fail, as a batch-size finder or cuDNN's autotuner expects.

    It applies to all threads, since PyTorch runs a backward pass on threads of its own. Such blocks can nest.
    """
    _library.load().call("pause_spill", 1)
    try:
        yield
    finally:
        _library.load().call("pause_spill", -1)


@functools.cache
def site_writer() -> Callable[[object, ctypes.c_size_t], object]:
    """Returns the function of _site.c, which writes the line of the program that is allocating."""
    return ctypes.PyDLL(str(_library.path("site.so"))).gpumem_write_site


def site() -> bytes:
    """Returns that line."""
    text = ctypes.create_string_buffer(512)
    site_writer()(text, ctypes.c_size_t(len(text)))
    return text.value
