"""Wraps the PyTorch functions that gpumem's backend must hear about, and those that assume PyTorch's own allocator."""

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from . import _sleep, _torch_settings
from ._errors import Error

Original = Callable[..., Any]


def _around(owner: object, name: str) -> Callable[[Callable[..., object]], None]:
    """Returns a decorator that replaces `owner.name` with a function, which gets the original as its first argument."""

    def replace(function: Callable[..., object]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*arguments: object, **options: object) -> object:
            return function(original, *arguments, **options)

        setattr(owner, name, wrapper)

    return replace


def _report_device_waits(backend: ctypes.CDLL) -> None:
    """Tells the backend when the script waits for a device, since freed memory can then pass between streams.

    Only private functions are wrapped. Dynamo recognizes the public ones by identity, so they must stay as they are.
    """
    synchronize = backend.gpumem_torch_synchronize
    synchronize.restype = None

    @_around(torch._C, "_cuda_synchronize")
    def _(original: Original) -> None:
        synchronize(-1)
        original()

    @_around(torch._C, "_accelerator_synchronizeDevice")
    def _(original: Original, device: int) -> None:
        synchronize(device)
        original(device)


def _watch_captures(backend: ctypes.CDLL) -> None:
    """Shows the backend each captured graph, and each capture that fails. Older PyTorch releases tell their allocator of neither."""
    observe, abandon = backend.gpumem_torch_observe_capture, backend.gpumem_torch_abandon_capture
    observe.restype = abandon.restype = ctypes.c_char_p
    backend.gpumem_torch_capturing_graph.restype = ctypes.c_uint64

    @_around(torch.cuda.CUDAGraph, "capture_end")
    def _(original: Original, graph: torch.cuda.CUDAGraph) -> None:
        observe()  # if this fails, so will the capture, with a better message
        graph._gpumem_id = backend.gpumem_torch_capturing_graph()
        try:
            original(graph)
        except BaseException as failure:
            if message := abandon():
                raise Error(message.decode()) from failure
            raise


def _guard_replays() -> None:
    """Makes a graph's replay raise an error if its memory is asleep, since the replay would destroy the CUDA context.

    Replays are frequent, so this does without the slower `_around`.
    """
    original = torch.cuda.CUDAGraph.replay

    @functools.wraps(original)
    def replay(graph: torch.cuda.CUDAGraph) -> None:
        _sleep.check_graph(getattr(graph, "_gpumem_id", 0))
        original(graph)

    torch.cuda.CUDAGraph.replay = replay


def _mark_registrations(backend: ctypes.CDLL) -> None:
    """Tells the backend while NCCL registers a pool.

    NCCL finds the memory to register in the pool's snapshot, and the backend must then leave gpumem's segments out.
    """
    set_registering = backend.gpumem_torch_set_registering
    set_registering.argtypes, set_registering.restype = [ctypes.c_bool], None

    def marked(original: Original, *arguments: object, **options: object) -> object:
        set_registering(True)
        try:
            return original(*arguments, **options)
        finally:
            set_registering(False)

    classes = vars(torch._C._distributed_c10d).values() if torch.distributed.is_available() else ()
    for each in filter(lambda value: isinstance(value, type), classes):
        for name in vars(each).keys() & {"register_mem_pool", "deregister_mem_pool"}:
            _around(each, name)(marked)


def _label_shared_tensors() -> None:
    """Makes a process that is not on gpumem fail with a clear error when it unpickles a tensor that was shared with it.

    PyTorch's allocator would blame "a future version of torch". So the tensor's handle gets a class, receiver_must_run_on_gpumem,
    that only this function defines, and unpickling fails with that name. The class is put in one of PyTorch's modules, since some
    receivers refuse to unpickle classes from anywhere else.
    """
    home = torch.multiprocessing.reductions
    label = type("receiver_must_run_on_gpumem", (bytes,), {"__module__": home.__name__})
    setattr(home, label.__name__, label)

    @_around(torch.storage.TypedStorage, "_share_cuda_")
    def _(original: Original, storage: object) -> tuple[object, ...]:
        device, handle, *rest = original(storage)
        return (device, label(handle) if handle and handle.startswith(b"@gpumem") else handle, *rest)


def _mend_snapshots_by_pool() -> None:
    """Works around a reference-counting bug in PyTorch's snapshot of one pool.

    PyTorch drops a reference that it does not own to each number in the pool's id, and soon crashes if a number is above 256.
    """

    @_around(torch._C, "_cuda_memorySnapshot")
    def _(original: Original, pool: object) -> object:
        for number in pool if isinstance(pool, tuple) else ():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(number))
        return original(pool)


def _collect_before_pool_errors() -> None:
    """Collects garbage and checks again before telling torch.compile that a pool has an unexpected tensor.

    torch.compile would do the same, but its second check reads a snapshot, which does not show a stitched tensor at the tensor's
    own address.
    """

    @_around(torch._C, "_cuda_checkPoolLiveAllocations")
    def _(original: Original, *arguments: object) -> bool:
        if original(*arguments):
            return True
        gc.collect()
        return bool(original(*arguments))


def _watch_settings() -> None:
    """Adapts the allocator settings that a script makes after it has imported PyTorch."""

    @_around(torch._C, "_cuda_init")
    def _(original: Original) -> None:
        _torch_settings.adapt_environment()
        original()

    @_around(torch._C, "_accelerator_setAllocatorSettings")
    def _(original: Original, configuration: str) -> None:
        original(_torch_settings.adapt(configuration))

    @_around(torch._C, "_cuda_changeCurrentAllocator")
    def _(original: Original, allocator: object) -> None:
        original(allocator)
        _torch_settings.say("PyTorch does not run on gpumem, since the script has called change_current_allocator")


def apply(backend: ctypes.CDLL) -> None:
    """Installs all the wrappers of this module."""
    _report_device_waits(backend)
    _watch_captures(backend)
    _guard_replays()
    _mark_registrations(backend)
    _label_shared_tensors()
    _mend_snapshots_by_pool()
    _collect_before_pool_errors()
    _watch_settings()
