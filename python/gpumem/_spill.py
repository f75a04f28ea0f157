"""Spill to the host."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator

from . import _library

_LIBRARIES = ("gpumem", "torch", "cupy", "cupyx")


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


def site() -> bytes:
    """Returns the line of the program that is allocating. A backward pass has none, so it gets the main thread's."""
    # A variable that held this call's own frame would make a cycle, which would keep the callers' tensors alive.
    starts = [sys._getframe(1)]
    if (main := threading.main_thread().ident) and main != threading.get_ident():
        starts += [frame for thread, frame in sys._current_frames().items() if thread == main]
    for start in starts:
        for frame, line in traceback.walk_stack(start):
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
                return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}".encode(errors="replace")
    return b""
