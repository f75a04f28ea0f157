"""CuPy's glue on the simulated device, with stand_ins/cupy.py in place of CuPy."""

import ctypes
import gc
import os
import pickle
import signal
import sys
import threading
from pathlib import Path

import gpumem
import pytest
from gpumem import _library

MIB = 1 << 20
FLEETING, UNDECLARED_USES = 2, 4  # a stream's flags in gpumem.h
FOLDERS = [Path(__file__).parent / "stand_ins", Path(__file__).parent]


def simulated(**environment):
    """Runs a test in a process of its own, and passes it the stand-in and its default pool."""

    def decorate(body):
        def test(python):
            result = python(
                "-c", f"import {__name__}, {body.__module__} as t; {__name__}.run(t.{body.__name__}.body)", path=FOLDERS, **environment
            )
            assert (result.returncode, result.stderr) == (0, "")

        test.body = body
        return test

    return decorate


def run(body):
    import cupy
    import simulated_machine

    pool = cupy.get_default_memory_pool()  # a reference from before the install must work
    simulated_machine.start(cupy.machine.devices, cupy.DEVICE_BYTES)
    gpumem.install()
    body(cupy, pool)


def watch(cupy, *names):
    """Returns a list that gains CuPy's calls from now on, and the calls of gpumem that are named.

    To see the allocations and frees that C makes, call it before the first allocation.
    """
    calls, functions = cupy.machine.calls, _library.load().functions

    def logged(name, function):
        def call(first, *rest):
            calls.append((name, (first.handle, first.device, first.flags)) if isinstance(first, _library.Stream) else (name, first, *rest))
            return function(first, *rest)

        return type(function)(call)

    functions.update({name: logged(name, functions[name]) for name in names})
    calls.clear()
    return calls


def tensor(size, device=0):
    """Allocates as PyTorch does, and returns the address."""
    address = ctypes.c_void_p()
    _library.load().call("alloc", _library.Stream(0, device, UNDECLARED_USES), size, 0, 0, address)
    return address.value


def test_import_starts_nothing(python):
    code = """
import cupy, gpumem
gpumem.install()
print(cupy.cuda.get_allocator().__qualname__, "libgpumem" in open("/proc/self/maps").read())
"""
    result = python("-m", "gpumem", "-c", code, path=FOLDERS)
    assert (result.stdout, result.stderr) == ("Pool.malloc False\n", "")


def test_an_earlier_allocator_stays_with_a_warning(python):
    code = "import cupy, gpumem; cupy.cuda.set_allocator(abs); gpumem.install(); print(cupy.cuda.alloc(-1))"
    result = python("-c", code, path=FOLDERS)
    assert result.stdout == "1\n"
    assert "CuPy keeps the allocator" in result.stderr


def test_cupy_with_other_fields_is_refused(python):
    code = """
import cupy, gpumem
cupy.cuda.BaseMemory = cupy.compiled_class(b"cupy.BaseMemory", (b"size", "n"), (b"ptr", "n"), (b"device_id", "i"))
gpumem.install()
"""
    assert "fields that gpumem does not know" in python("-c", code, path=FOLDERS).stderr


def test_arrays_that_are_left_at_exit(python):
    code = """
import cupy, simulated_machine, sys
simulated_machine.start(cupy.machine.devices)
early, cycle, sys.late = cupy.cuda.alloc(1), [cupy.cuda.alloc(1)], cupy.cuda.alloc(1)
cycle.append(cycle)
"""
    result = python("-m", "gpumem", "-c", code, path=FOLDERS)
    assert (result.returncode, result.stderr) == (0, "")


@simulated()
def test_usual_calls_run_none_of_gpumems_python(cupy, pool):
    assert cupy.cuda.get_allocator() == pool.malloc
    cupy.cuda.alloc(1)
    modules = set()
    sys.setprofile(lambda frame, event, argument: modules.add(frame.f_globals["__name__"]))
    for stream in (0, 2):
        cupy.Stream(stream).use()
        cupy.cuda.alloc(1000)
    sys.setprofile(None)
    assert modules == {"cupy", __name__}


@simulated()
def test_calls_leak_no_objects(cupy, pool):
    stream, hooks = cupy.Stream(2), cupy.cuda.memory_hook.get_memory_hooks()
    stream.use()
    pool.set_limit(size=MIB)

    def counts_after(rounds):
        for _ in range(rounds):
            pool.malloc(1000), pool.malloc(0)
            with pytest.raises(cupy.OutOfMemoryError):
                pool.malloc(2 * MIB)
        gc.collect()
        return [sys.getrefcount(item) for item in (pool, stream, hooks, type(pool.malloc(1).mem))]

    assert counts_after(1) == counts_after(3)


@simulated()
def test_other_threads_run_while_gpumem_waits(cupy, pool):
    """sem_wait takes the place of alloc and free_quickly, so a stream's handle and a buffer's address name the semaphore."""
    libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 0)
    _library.load().functions.update(alloc=libc.sem_wait, free_quickly=libc.sem_wait)
    pool._open()
    cupy.Stream(ctypes.addressof(semaphore)).use()
    sys.setswitchinterval(1000)  # another thread now runs only if this one gives up Python's lock
    signal.alarm(30)

    def while_waiting(call):
        begun = threading.Event()
        threading.Thread(target=lambda: (begun.wait(), libc.sem_post(semaphore))).start()
        begun.set()
        return call()

    memory = while_waiting(lambda: cupy.cuda.alloc(1).mem)
    memory.ptr = ctypes.addressof(semaphore)
    while_waiting(memory.free)


@simulated()
def test_sizes_that_repeat_make_no_call_that_could_wait(cupy, pool):
    calls = watch(cupy, "alloc", "free_quickly")
    for _ in range(10):
        cupy.cuda.alloc(5000)
    assert [name for name, *_ in calls] == ["alloc"]
    assert pool.used_bytes() == 0


@simulated()
def test_a_later_allocator_survives_another_install(cupy, pool):
    cupy.cuda.set_allocator(abs)
    gpumem.install()
    assert cupy.cuda.get_allocator() is abs
    cupy.cuda.set_allocator(pool.malloc)
    assert cupy.cuda.alloc(1).mem.size == 512


@simulated()
def test_counts_are_of_cupys_arrays_alone(cupy, pool):
    tensor(64 * MIB)
    assert (pool.used_bytes(), pool.total_bytes(), pool.n_free_blocks()) == (0, 0, 0)
    small, large = cupy.cuda.alloc(1000), cupy.cuda.alloc(32 * MIB)
    assert (small.mem.ptr, small.mem.size, small.mem.device_id, small.mem.identity) == (small.ptr, 1024, 0, "Memory")
    assert pool.used_bytes() == 32 * MIB + 1024
    assert gpumem.memory()["live"] == 96 * MIB + 1024
    del large
    assert pool.used_bytes() == 1024
    assert pool.free_bytes() == pool.total_bytes() - 1024 >= 32 * MIB
    assert pool.n_free_blocks() > 0
    small.mem.free()
    small.mem.free()
    assert pool.used_bytes() == 0


@simulated()
def test_free_all_blocks_gives_cupys_memory_back(cupy, pool):
    tensor(64 * MIB)
    before = gpumem.memory()["reserved"]
    for wait in (False, True):
        cupy.cuda.alloc(128 * MIB), cupy.cuda.alloc(1)
        if wait:
            cupy.cuda.runtime.deviceSynchronize()
        pool.free_all_blocks()
        assert (pool.total_bytes(), pool.n_free_blocks()) == (0, 0)
        assert gpumem.memory()["reserved"] <= before


@simulated()
def test_free_all_blocks_beside_pytorchs_idle_memory(cupy, pool):
    cupy.cuda.alloc(128 * MIB)
    _library.load().functions["free_quickly"](tensor(256 * MIB))
    before = gpumem.memory()["reserved"]
    pool.free_all_blocks()
    assert pool.total_bytes() == 0
    assert gpumem.memory()["reserved"] <= before - 128 * MIB


@simulated()
def test_limit_is_exact_and_of_cupys_arrays_alone(cupy, pool):
    tensor(256 * MIB)
    pool.set_limit(size=100 * MIB)
    cupy.cuda.alloc(60 * MIB)
    kept = cupy.cuda.alloc(100 * MIB)
    with pytest.raises(cupy.OutOfMemoryError, match=r"Out of memory allocating 512 bytes\. gpumem: .*limit") as caught:
        cupy.cuda.alloc(1)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    tensor(256 * MIB)
    assert gpumem.memory()["limit"] == 0
    pool.set_limit(fraction=0.125)
    assert cupy.cuda.alloc(28 * MIB).ptr
    with pytest.raises(cupy.OutOfMemoryError):
        cupy.cuda.alloc(29 * MIB)
    pool.set_limit(size=MIB)  # below what is live
    with pytest.raises(cupy.OutOfMemoryError):
        cupy.cuda.alloc(1)
    for none in (0, 2**64 - 1):
        pool.set_limit(size=none)
        assert cupy.cuda.alloc(200 * MIB).ptr != kept.ptr


@simulated(CUPY_GPU_MEMORY_LIMIT=str(8 * MIB))
def test_each_device_has_its_own_limit_and_counts(cupy, pool):
    pool.set_limit(size=16 * MIB)
    kept = [cupy.cuda.alloc(16 * MIB)]
    cupy.Device(1).use()
    assert pool.used_bytes() == 0
    kept.append(cupy.cuda.alloc(8 * MIB))
    assert (kept[1].mem.device_id, pool.used_bytes()) == (1, 8 * MIB)
    with pytest.raises(cupy.OutOfMemoryError):
        cupy.cuda.alloc(1)


@simulated()
def test_gpumems_limit_covers_both_libraries(cupy, pool):
    gpumem.set_limit(128 * MIB)
    address = tensor(100 * MIB)
    with pytest.raises(cupy.OutOfMemoryError):
        cupy.cuda.alloc(100 * MIB)
    _library.load().functions["free_quickly"](address)
    assert cupy.cuda.alloc(100 * MIB).ptr
    _library.load().functions["free_quickly"](tensor(100 * MIB))
    calls = watch(cupy, "synchronize")
    gpumem.trim()
    gpumem.trim(1)
    assert (gpumem.memory()["reserved"], calls) == (0, [("synchronize", 0)])


@simulated()
def test_free_all_blocks_says_whose_trim_it_is(cupy, pool):
    cupy.cuda.alloc(MIB)
    calls = watch(cupy, "trim", "trim_for")
    pool.free_all_blocks()
    assert [name for name, *_ in calls] == ["free_all_blocks", "trim_for"]


@simulated()
def test_requests_that_are_empty_or_wrong(cupy, pool):
    calls = watch(cupy, "alloc")
    assert (cupy.cuda.alloc(0).ptr, calls) == (0, [])
    for arguments in [(1.5,), ((1,),), (), (1, 1)]:
        with pytest.raises(TypeError):
            pool.malloc(*arguments)
    with pytest.raises(TypeError):
        pool.malloc(bytes=1)
    assert [cupy.cuda.alloc(size).mem.size for size in (-1, 2**62, 2**64)] == [-1, 2**62, 2**64]  # from CuPy's own pool
    assert calls == []
    with pytest.raises(ValueError, match="a limit of 0 bytes"):
        gpumem.set_limit(0)
    cupy.Stream(0xDEAD0).use()
    with pytest.raises(gpumem.Error, match="CUDA_ERROR_INVALID_HANDLE"):
        cupy.cuda.alloc(1)
    assert pool.used_bytes() == 0


@simulated()
def test_size_may_be_a_keyword_or_any_integer_type(cupy, pool):
    class Size:
        def __index__(self):
            return 513

    assert (pool.malloc(size=513).mem.size, pool.malloc(Size()).mem.size) == (1024, 1024)


@simulated()
def test_cupys_errors_pass_through(cupy, pool):
    cupy.cuda.runtime.getDeviceCount = lambda: 1 // 0
    with pytest.raises(ZeroDivisionError):
        cupy.cuda.alloc(1)
    cupy.cuda.runtime.getDeviceCount = lambda: 1
    for stream, error in [(object(), AttributeError), (cupy.Stream(None), TypeError)]:
        cupy.Stream.use(stream)
        with pytest.raises(error):
            cupy.cuda.alloc(1)
    assert gpumem.memory()["peak_live"] == 0


@simulated()
def test_garbage_is_collected_before_failing(cupy, pool):
    gc.disable()
    pool.set_limit(size=8 * MIB)
    cycle = [cupy.cuda.alloc(8 * MIB)]
    cycle.append(cycle)
    del cycle
    assert cupy.cuda.alloc(8 * MIB).ptr
    assert _library.load().stats(0).failures == 1


@simulated()
def test_finalizers_in_a_cycle_still_have_their_arrays(cupy, pool):
    seen = []

    class Owner:
        def __init__(self, array):
            self.array, self.cycle = array, self

        def __del__(self):
            seen.append(pool.used_bytes())

    Owner(cupy.cuda.alloc(512))
    gc.collect()
    assert (seen, pool.used_bytes()) == ([512], 0)


@simulated()
def test_hooks(cupy, pool):
    calls = []

    class Hook:
        def __getattr__(self, name):
            return lambda **arguments: calls.append((name, arguments))

    cupy.cuda.memory_hook.get_memory_hooks()["hook"] = Hook()
    request = {"device_id": 0, "size": 1000, "mem_size": 1024}
    for grows in (True, False):
        calls.clear()
        memory = cupy.cuda.alloc(1000).mem
        buffer = {"device_id": 0, "mem_size": 1024, "mem_ptr": memory.ptr, "pmem_id": id(memory)}
        growth = {"device_id": 0, "mem_size": pool.total_bytes()}
        acquired = [("alloc_preprocess", growth), ("alloc_postprocess", {**growth, "mem_ptr": memory.ptr})]
        del memory
        assert calls == [
            ("malloc_preprocess", request),
            *(acquired if grows else []),
            ("malloc_postprocess", request | buffer),
            ("free_preprocess", buffer),
            ("free_postprocess", buffer),
        ]
    pool.set_limit(size=512)
    with pytest.raises(cupy.OutOfMemoryError):
        cupy.cuda.alloc(1000)
    assert calls[-1] == ("malloc_postprocess", {**request, "mem_ptr": 0, "pmem_id": 0})


@simulated()
def test_hooks_hear_of_an_earlier_arrays_free_and_cannot_prevent_it(cupy, pool):
    class Hook:
        def free_preprocess(self, **arguments):
            raise LookupError(arguments)

    memory = cupy.cuda.alloc(1000).mem
    buffer = {"device_id": 0, "mem_size": 1024, "mem_ptr": memory.ptr, "pmem_id": id(memory)}
    cupy.cuda.memory_hook.get_memory_hooks()["hook"] = Hook()
    with pytest.raises(LookupError) as caught:
        memory.free()
    memory.free()
    assert (caught.value.args, pool.used_bytes()) == ((buffer,), 0)


@simulated()
def test_array_outlives_the_modules_with_a_hook_entered(cupy, pool):
    calls = []

    class Hook:
        def free_preprocess(self, **arguments):
            calls.append("before")

        def free_postprocess(self, **arguments):
            calls.append("after")

    array = cupy.cuda.alloc(1000)
    cupy.cuda.memory_hook.get_memory_hooks()["hook"] = Hook()
    names = vars(sys.modules[type(array.mem).__module__])
    names.update(dict.fromkeys(names.keys() - {"__builtins__"}))  # as Python does when it exits
    del array
    assert (calls, pool.used_bytes()) == (["before", "after"], 0)


@simulated()
def test_each_thread_has_its_own_hooks(cupy, pool):
    calls = []

    class Hook:
        def __getattr__(self, name):
            return lambda **arguments: calls.append(name)

    def work():
        cupy.cuda.alloc(1)
        cupy.cuda.memory_hook.get_memory_hooks()["hook"] = Hook()
        cupy.cuda.alloc(1)

    cupy.cuda.alloc(1)
    for _ in range(2):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        cupy.cuda.alloc(1)
    assert calls == ["malloc_preprocess", "malloc_postprocess", "free_preprocess", "free_postprocess"] * 2


@simulated()
def test_legacy_stream_reuses_at_once(cupy, pool):
    calls = watch(cupy, "try_alloc")
    assert cupy.cuda.alloc(8 * MIB).ptr == cupy.cuda.alloc(8 * MIB).ptr
    assert calls == [("try_alloc", (1, 0, UNDECLARED_USES))] * 2


@simulated()
def test_memory_passes_to_another_stream_only_after_a_device_wait(cupy, pool):
    cupy.cuda.alloc(64 * MIB)
    cupy.Stream(2).use()
    kept = [cupy.cuda.alloc(64 * MIB)]
    total = pool.total_bytes()
    assert total >= 128 * MIB
    cupy.Device(0).synchronize()
    kept.append(cupy.cuda.alloc(64 * MIB))
    assert pool.total_bytes() == total


@simulated(CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")
def test_stream_0_can_mean_the_per_thread_stream(cupy, pool):
    calls = watch(cupy, "try_alloc")
    addresses = [cupy.cuda.alloc(8 * MIB).ptr for _ in range(2)]
    thread = threading.Thread(target=lambda: addresses.append(cupy.cuda.alloc(8 * MIB).ptr))
    thread.start()
    thread.join()
    assert addresses[0] == addresses[1] != addresses[2]
    assert calls == [("try_alloc", (2, 0, UNDECLARED_USES | FLEETING))] * 3


@simulated()
def test_device_waits_are_reported(cupy, pool):
    calls = watch(cupy, "synchronize")
    cupy.cuda.alloc(1)
    cupy.Device(0).synchronize()
    cupy.cuda.runtime.deviceSynchronize()
    cupy.Device(1).synchronize()
    assert calls == [("synchronize", 0), ("Device.synchronize", 0), ("synchronize", 0), ("deviceSynchronize",), ("Device.synchronize", 1)]


@simulated()
def test_captures_are_reported(cupy, pool):
    calls = watch(cupy, "alloc", "stream_retire")
    stream, named = cupy.Stream(2), (2, 0, UNDECLARED_USES | FLEETING)
    for _ in range(2):
        stream.begin_capture(mode=1)
        assert stream.end_capture() == "graph"
    assert calls == [("begin_capture", 1), ("alloc", named), ("end_capture",), ("stream_retire", named)] * 2


@simulated()
def test_only_devices_in_use_become_peers(cupy, pool):
    calls = watch(cupy, "add_peer")
    cupy.cuda.alloc(1)
    cupy.Device(1).use()
    pool.set_limit(size=MIB), pool.used_bytes(), pool.n_free_blocks(), pool.free_all_blocks()
    assert calls == [("free_all_blocks",)]
    cupy.Device(2).use()
    cupy.cuda.alloc(1)
    assert sorted(calls) == [("add_peer", 0, 2), ("add_peer", 2, 0), ("free_all_blocks",)]


@simulated()
def test_kernel_that_allocates_nothing_reaches_a_tensor(cupy, pool):
    calls = watch(cupy, "add_peer")
    tensor(MIB, device=2)
    with pytest.warns(UserWarning, match="Peer access"):
        cupy._core._kernel.warnings.warn("Peer access has been activated automatically.", stacklevel=1)
    assert sorted(calls) == [("add_peer", 0, 2), ("add_peer", 2, 0)]


@simulated()
def test_script_turns_peer_access_on(cupy, pool):
    calls = watch(cupy, "add_peer")
    cupy.cuda.runtime.deviceEnablePeerAccess(1)
    assert calls == [("_deviceEnsurePeerAccess", 1), ("add_peer", 1, 0)]


@simulated()
def test_devices_that_cannot_be_peers_get_plain_memory(cupy, pool):
    cupy.machine.peers = False
    calls = watch(cupy, "add_peer", "pool_open")
    for device in (0, 1):
        cupy.Device(device).use()
        pool.set_limit(size=100 * MIB)
        cupy.cuda.alloc(60 * MIB)
        assert cupy.cuda.alloc(100 * MIB).ptr
    assert [call[:4] for call in calls] == [("pool_open", device, b"cupy", _library.POOL_PLAIN) for device in (0, 1)]


@simulated(PYTHONWARNINGS="ignore::DeprecationWarning")  # of a fork in a process with threads
def test_forked_child_drops_arrays_and_is_told_why_it_cannot_allocate(cupy, pool):
    array = cupy.cuda.alloc(512)
    if os.fork() == 0:
        del array
        try:
            cupy.cuda.alloc(512)
        except gpumem.Error as error:
            os._exit("fork" not in str(error))
        os._exit(2)
    assert (os.wait()[1], pool.used_bytes()) == (0, 512)
