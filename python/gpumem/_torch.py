"""Installs the backend in PyTorch."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _build, _library, _report, _spill, _torch_patches, _torch_settings
from ._errors import Error

_TOO_LATE = "gpumem: PyTorch has already started CUDA; call gpumem.install() earlier, or start the program with `gpumem run`"


def install() -> None:
    """Builds the backend if need be, and puts it in place of PyTorch's allocator."""
    _backend()


@functools.cache
def _backend() -> ctypes.CDLL:
    _build.check_release(torch)
    if torch.cuda.is_initialized():
        raise Error(_TOO_LATE)
    _torch_settings.adapt_environment()
    library = _library.path()
    backend = _build.backend(torch)
    backend.gpumem_torch_install.restype = ctypes.c_bool
    if not backend.gpumem_torch_install(os.fsencode(library)):
        raise Error(_TOO_LATE)
    _torch_patches.apply(backend)
    backend.gpumem_torch_set_site_writer(_spill.site_writer())
    backend.gpumem_torch_prepare_sleep.restype = ctypes.c_int64
    if _report.wanted():
        torch.cuda._lazy_call(_record_for_report)  # recording now would start CUDA
    return backend


def _in_use() -> bool:
    """A script may have replaced gpumem, by change_current_allocator."""
    return bool(torch.cuda.get_allocator_backend() == "gpumem")


def is_recording() -> bool:
    return _in_use() and bool(torch._C._cuda_isHistoryEnabled())


def dump_snapshot(path: os.PathLike[str]) -> None:
    torch.cuda.memory._dump_snapshot(os.fspath(path))


def _record_for_report() -> None:
    if _in_use():
        torch._C._cuda_attach_out_of_memory_observer(_report.page().failed)
        if not is_recording():  # the script's own settings stand
            torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=_report.EVENTS)


def current_device() -> int:
    return int(torch.cuda.current_device())


@contextlib.contextmanager
def route_to(device: int, pool: int) -> Iterator[None]:
    """Sends this thread's tensors on a device to one of gpumem's pools."""
    _backend().gpumem_torch_enter_pool(device, ctypes.c_uint64(pool))
    try:
        yield
    finally:
        _backend().gpumem_torch_leave_pool(device, ctypes.c_uint64(pool))


def prepare_sleep() -> int:
    """Frees the tensors that other processes have finished with, and returns the bytes of PyTorch's own allocator."""
    if not torch.cuda.is_initialized():
        return 0
    torch.cuda.ipc_collect()
    return int(_backend().gpumem_torch_prepare_sleep())


def wrap(allocate: Callable[[int], Any], shape: tuple[int, ...], dtype: object) -> object:
    """Returns a tensor over a buffer that `allocate` makes for an item's size, or None if the dtype is not PyTorch's."""
    if not isinstance(dtype, torch.dtype):
        return None
    torch.cuda.init()
    buffer = allocate(dtype.itemsize)
    device = torch.device("cuda", buffer.device)
    # The public ways ask the driver where the memory is, and there is none yet.
    storage = torch._C._construct_storage_from_data_pointer(buffer.address, device, buffer.size)
    storage._gpumem_buffer = buffer  # PyTorch keeps a storage's attributes for as long as any tensor is over it
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)
