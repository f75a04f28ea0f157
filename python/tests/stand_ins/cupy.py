"""The few parts of CuPy that gpumem touches, for tests on the simulated device. It has memory but no arrays or kernels."""

import collections
import contextlib
import ctypes
import os
import struct
import sys
import threading
import warnings
from types import SimpleNamespace

DEVICE_BYTES = 1 << 30

# What tests may set or read.
machine = SimpleNamespace(devices=3, peers=True, calls=[])


class _Current(threading.local):
    device = 0
    stream = None
    allocator = None

    def __init__(self):
        self.hooks = collections.OrderedDict()


_current = _Current()


def _logged(name):
    def call(*arguments):
        machine.calls.append((name, *arguments))

    call.__name__ = name
    return call


class Device:
    def __init__(self, id):
        self.id = id

    def use(self):
        _current.device = self.id

    def synchronize(self):
        machine.calls.append(("Device.synchronize", self.id))


class Stream:
    def __init__(self, ptr, device_id=-1):
        self.ptr, self.device_id = ptr, device_id

    def use(self):
        _current.stream = self

    def begin_capture(self, mode=None):
        machine.calls.append(("begin_capture", mode))

    def end_capture(self):
        machine.calls.append(("end_capture",))
        return "graph"


class Graph:
    def launch(self, stream=None):
        machine.calls.append(("launch",))


def dtype(code):
    return SimpleNamespace(itemsize=struct.calcsize(code))


def ndarray(shape, dtype, memptr):
    return SimpleNamespace(shape=shape, data=memptr)


def compiled_class(name, *fields):
    """Returns a class whose objects hold C integers, each given as its name and its format in the module struct."""
    kinds = {"i": 1, "n": 19}  # Python's T_INT and T_PYSSIZET

    def lasting(data):
        buffer = ctypes.create_string_buffer(data)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))
        return ctypes.addressof(buffer)

    members, offset = b"", object.__basicsize__
    for field, form in fields:
        members += struct.pack("PiniP", lasting(field), kinds[form], offset, 0, 0)  # a PyMemberDef
        offset += 8
    slots = struct.pack("iPiP", 72, lasting(members + bytes(40)), 0, 0)  # Py_tp_members, and the end
    spec = struct.pack("PiiIP", lasting(name), offset, 0, 1 << 10, lasting(slots))  # Py_TPFLAGS_BASETYPE
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p)(("PyType_FromSpec", ctypes.pythonapi))(spec)


BaseMemory = compiled_class(b"cupy.BaseMemory", (b"ptr", "n"), (b"size", "n"), (b"device_id", "i"))


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size} bytes.")


class MemoryPool:
    """It keeps a limit for each device, and never holds memory."""

    __slots__ = ("limits",)

    def __init__(self):
        self.limits = {}

    def malloc(self, size):
        return MemoryPointer(SimpleNamespace(ptr=0, size=size), 0)

    def set_limit(self, size=None, fraction=None):
        self.limits[_current.device] = size or int((fraction or 0) * DEVICE_BYTES)

    def get_limit(self):
        return self.limits.get(_current.device, int(os.environ.get("CUPY_GPU_MEMORY_LIMIT", "0")))

    def free_all_blocks(self, stream=None):
        machine.calls.append(("free_all_blocks",))

    def used_bytes(self):
        return 0

    free_bytes = total_bytes = n_free_blocks = used_bytes


_pool = MemoryPool()
_allocator = _pool.malloc


def get_default_memory_pool():
    return _pool


def _set_allocator(allocator):
    global _allocator
    _allocator = allocator


@contextlib.contextmanager
def _using_allocator(allocator):
    outer, _current.allocator = _current.allocator, allocator
    yield
    _current.allocator = outer


cuda = SimpleNamespace(
    BaseMemory=BaseMemory,
    Device=Device,
    Graph=Graph,
    UnownedMemory=lambda ptr, size, owner, device_id: SimpleNamespace(ptr=ptr, size=size, owner=owner),
    using_allocator=_using_allocator,
    MemoryPointer=MemoryPointer,
    MemoryPool=MemoryPool,
    Stream=Stream,
    alloc=lambda size: cuda.get_allocator()(size),
    get_allocator=lambda: _current.allocator or _allocator,
    get_current_stream=lambda device_id=-1: _current.stream or Stream(0),
    set_allocator=_set_allocator,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    memory_hook=SimpleNamespace(get_memory_hooks=lambda: _current.hooks),
    stream=SimpleNamespace(_BaseStream=Stream),
    runtime=SimpleNamespace(
        getDevice=lambda: _current.device,
        getDeviceCount=lambda: machine.devices,
        deviceCanAccessPeer=lambda device, peer: machine.peers,
        deviceSynchronize=_logged("deviceSynchronize"),
        deviceEnablePeerAccess=_logged("deviceEnablePeerAccess"),
        _deviceEnsurePeerAccess=_logged("_deviceEnsurePeerAccess"),
    ),
)
_core = SimpleNamespace(_kernel=SimpleNamespace(warnings=warnings))

sys.modules["cupy_backends.cuda.api.runtime"] = cuda.runtime
sys.modules["cupy_backends.cuda.stream"] = SimpleNamespace(
    get_default_stream_ptr=lambda: 2 if os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM") == "1" else 1
)
