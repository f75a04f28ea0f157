"""The parts of PyTorch that a report uses, over the simulated device. Import this in place of `torch`.

Its snapshot is what the backend gives PyTorch: gpumem's segments and events in PyTorch's form, with the stacks that were kept here.
"""

import ctypes
import os
import pickle
import sys
import traceback
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import gpumem
import simulated_machine
from gpumem import _library

DEVICE_BYTES = 1 << 30

state = SimpleNamespace(started=False, queued=[], observers=[], length=0, requests=[], dumps=0)


class OutOfMemoryError(RuntimeError):
    pass


def init():
    if not state.started:
        state.started = True
        simulated_machine.start(1, DEVICE_BYTES)
        for call in state.queued:
            call()


class Tensor:
    def __init__(self, mib):
        init()
        self.address = ctypes.c_void_p()
        stack = [{"name": f.name, "filename": f.filename, "line": f.lineno} for f in reversed(traceback.extract_stack()[:-1])]
        status = _library.load().functions["alloc"](_library.Stream(), mib << 20, 0, 0, self.address)
        if state.length:
            state.requests.append((mib << 20, stack))
        if status:
            for observer in state.observers:
                observer(0, mib << 20, DEVICE_BYTES, 0)
            raise OutOfMemoryError("CUDA out of memory")

    def __del__(self, free=lambda address, load=_library.load: load().functions["free_quickly"](address)):
        free(self.address)


def record_memory_history(context="all", stacks="all", max_entries=1000):
    init()
    state.length = max_entries
    _library.load().call("set_history", 2 * max_entries + 64)


def dump_snapshot(path):
    state.dumps += 1
    _library.load().call("snapshot_save", os.fsencode(path), 1)  # GPUMEM_FORMAT_TORCH
    with open(path, "rb") as file:
        snapshot = pickle.load(file)
    [trace], stack_at = snapshot["device_traces"], {}
    pieces = [event for event in trace if event["action"] in ("alloc", "oom")]
    for size, stack in reversed(state.requests):
        while size > 0 and pieces:  # a stitched tensor has several events
            event = pieces.pop()
            size, event["frames"] = size - event["size"], stack
            stack_at.setdefault(event.get("addr"), stack)
    for block in (block for segment in snapshot["segments"] for block in segment["blocks"]):
        block["frames"] = stack_at.get(block["address"], [])
    del trace[: -state.length]
    with open(path, "wb") as file:
        pickle.dump(snapshot, file)


torch = sys.modules["torch"] = MagicMock(__version__="2.11.0")
torch.cuda.is_initialized = lambda: state.started
torch.cuda.get_allocator_backend = lambda: "gpumem"
torch.cuda._lazy_call = state.queued.append
torch.cuda.memory = SimpleNamespace(_record_memory_history=record_memory_history, _dump_snapshot=dump_snapshot)
torch._C._cuda_attach_out_of_memory_observer = state.observers.append
torch._C._cuda_isHistoryEnabled = lambda: state.length > 0
with patch("gpumem._build.backend"), patch("ctypes.CDLL"), patch("gpumem._torch_patches.apply"):
    gpumem.install()
