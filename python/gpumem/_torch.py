"""Installs the backend in PyTorch."""

import ctypes
import functools
import gc
import os
import re
from pathlib import Path

import torch

from . import _build, _library
from ._errors import Error

VERSIONS = ("2.10", "2.11", "2.12")

_TOO_LATE = "gpumem: PyTorch has already started CUDA; call gpumem.install() earlier, or run `python -m gpumem SCRIPT`"


def _check() -> None:
    if ".".join(torch.__version__.split(".")[:2]) not in VERSIONS:
        raise Error(f"gpumem: PyTorch {torch.__version__} is not supported, only {', '.join(VERSIONS)}")
    if not torch.version.cuda:
        raise Error(f"gpumem: PyTorch {torch.__version__} was built without CUDA")
    if torch.cuda.is_initialized():
        raise Error(_TOO_LATE)
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if re.search(r"\bbackend\s*:", os.environ.get(name, "")):
            raise Error(f"gpumem: {name} chooses another allocator; remove its backend setting")
    if os.environ.get("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "0").lower() in ("1", "y", "yes", "t", "true"):
        raise Error("gpumem does not support TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK, since its segments move")


def _watch_captures(backend: ctypes.CDLL) -> None:
    """Shows the backend each graph, and each capture that fails. PyTorch tells its allocator of neither."""
    observe, abandon = backend.gpumem_torch_observe_capture, backend.gpumem_torch_abandon_capture
    observe.restype = abandon.restype = ctypes.c_char_p
    original = torch.cuda.CUDAGraph.capture_end

    @functools.wraps(original)
    def capture_end(graph: torch.cuda.CUDAGraph) -> None:
        observe()  # if that fails then so will the capture, with a better message
        try:
            original(graph)
        except BaseException as failure:
            if message := abandon():
                raise Error(message.decode()) from failure
            raise

    torch.cuda.CUDAGraph.capture_end = capture_end


def _mend_snapshots_by_pool() -> None:
    """PyTorch drops a reference to each number of the pool's id, and soon crashes if one is above 256."""
    original = torch._C._cuda_memorySnapshot

    def snapshot(pool: object) -> object:
        for number in pool if isinstance(pool, tuple) else ():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(number))
        return original(pool)

    torch._C._cuda_memorySnapshot = snapshot


def _collect_before_pool_errors() -> None:
    """If a pool has a tensor that torch.compile does not expect, it collects garbage and looks again, in a snapshot.

    That would not show a stitched tensor at its own address, so collect and ask again first.
    """
    original = torch._C._cuda_checkPoolLiveAllocations

    def check(*arguments: object) -> bool:
        if original(*arguments):
            return True
        gc.collect()
        return bool(original(*arguments))

    torch._C._cuda_checkPoolLiveAllocations = check


def _refuse_another_allocator(allocator: object) -> None:
    raise Error("gpumem is PyTorch's allocator, so change_current_allocator is not supported; use a MemPool")


@functools.cache
def install() -> None:
    """Builds the backend if need be, and puts it in place of PyTorch's allocator."""
    _check()
    library = _library.path()
    backend = ctypes.CDLL(str(_build.backend(Path(torch.__file__).parent, f"{torch.__version__} {torch.version.git_version}")))
    backend.gpumem_torch_install.restype = ctypes.c_bool
    if not backend.gpumem_torch_install(os.fsencode(library)):
        raise Error(_TOO_LATE)
    _watch_captures(backend)
    _mend_snapshots_by_pool()
    _collect_before_pool_errors()
    torch._C._cuda_changeCurrentAllocator = _refuse_another_allocator
