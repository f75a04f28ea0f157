import gc
import io
import json
import threading
import time

import gpumem
import pytest
import torch

cupy = pytest.importorskip("cupy")

MIB = 1 << 20
OutOfMemoryError = cupy.cuda.memory.OutOfMemoryError
SPIN = 'extern "C" __global__ void spin(long long n) { long long start = clock64(); while (clock64() - start < n); }'


@pytest.fixture
def pool():
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    yield pool
    pool.set_limit(size=0)


@pytest.fixture(scope="module")
def delay():
    """Keeps the current stream busy for about 0.1 s. Loading a kernel waits for the device, so the tests' kernels are loaded first."""
    kernel = cupy.RawKernel(SPIN, "spin")
    kernel((1,), (1,), (0,))
    x = filled(1, 1)
    cupy.add(x, x, out=x)
    return lambda: kernel((1,), (1,), (200_000_000,))


def empty(mib):
    return cupy.empty(mib * MIB, dtype=cupy.uint8)


def filled(mib, value):
    x = empty(mib)
    x.fill(value)
    return x


def new_stream():
    return cupy.cuda.Stream(non_blocking=True)


def await_graphs_end(pool, reserved):
    deadline = time.monotonic() + 5  # the driver reports a graph's end from a thread of its own
    while gpumem.memory()["reserved"] > reserved:
        assert time.monotonic() < deadline
        pool.free_all_blocks()


@pytest.fixture(params=["legacy", "new"])
def main(request):
    """A stream of each kind: gpumem can ask the legacy stream about its work at any time, and a new one only as it allocates."""
    return cupy.cuda.Stream.null if request.param == "legacy" else new_stream()


def test_one_cache_and_one_limit(request):
    request.addfinalizer(lambda: gpumem.set_limit(None))
    gpumem.set_limit(gpumem.memory()["reserved"] + 128 * MIB)
    x = filled(100, 1)
    assert torch.from_dlpack(x)[-1].item() == 1
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    del x
    y = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(OutOfMemoryError, match="limit"):
        empty(100)
    del y
    assert cupy.empty(0).size == 0


def test_pytorchs_fraction_leaves_out_cupys_arrays_and_a_graphs_dropped_input(pool, limit):
    before = gpumem.memory()["reserved"]
    limit(128 * MIB)
    with new_stream() as stream:
        kept, dropped = filled(256, 1), filled(256, 2)
        cupy.add(dropped, dropped, out=kept)  # loads the kernel
        kept.fill(0)
        stream.begin_capture()
        cupy.add(dropped, dropped, out=kept)
        graph = stream.end_capture()
        del dropped
        tensor = torch.zeros(100 * MIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
        graph.launch()
        assert int(kept[0]) == int(kept[-1]) == 4
    del tensor, kept, graph
    await_graphs_end(pool, before)


def test_counts_are_of_cupys_arrays_alone(pool):
    tensor = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    assert isinstance(pool, cupy.cuda.MemoryPool)
    assert (pool.used_bytes(), pool.total_bytes(), pool.n_free_blocks()) == (0, 0, 0)
    small, large = cupy.empty(1000, dtype=cupy.uint8), empty(256)
    memory = small.data.mem
    assert (memory.ptr, int(memory), memory.size, memory.device.id) == (small.data.ptr, small.data.ptr, 1024, 0)
    assert pool.used_bytes() == 256 * MIB + 1024
    del small, large, memory
    assert pool.used_bytes() == 0
    assert pool.free_bytes() == pool.total_bytes() > 256 * MIB
    assert pool.n_free_blocks() > 0
    reserved = gpumem.memory()["reserved"]
    pool.free_all_blocks()
    assert (pool.total_bytes(), pool.n_free_blocks()) == (0, 0)
    assert tensor.nbytes <= gpumem.memory()["reserved"] <= reserved - 256 * MIB


def test_limit_is_exact_and_of_cupys_arrays_alone(pool):
    pool.set_limit(size=100 * MIB)
    tensor = torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")
    empty(60)
    x = empty(100)
    with pytest.raises(OutOfMemoryError, match=r"limit set to: 104,857,600 bytes\)\. gpumem"):
        cupy.empty(1)
    del x, tensor
    pool.set_limit(fraction=0.25)
    assert pool.get_limit() == cupy.cuda.Device().mem_info[1] // 4
    assert empty(200).size
    with pytest.raises(ValueError, match="out of range"):
        pool.set_limit(fraction=2)
    with pytest.raises(OverflowError):
        pool.malloc(-1)


def test_limit_from_the_environment(python):
    code = "import cupy; x = cupy.empty(1 << 20, 'u1'); print(cupy.get_default_memory_pool().get_limit()); cupy.empty(1)"
    result = python("-m", "gpumem", "-c", code, CUPY_GPU_MEMORY_LIMIT=str(MIB))
    assert result.stdout == f"{MIB}\n"
    assert "gpumem: out of memory" in result.stderr


def test_pool_limit_and_arrays_from_before_the_install(python):
    code = """
import cupy, gpumem
pool = cupy.get_default_memory_pool()
pool.set_limit(size=4096)
early = cupy.empty(512, "u1")
gpumem.install()
late = cupy.empty(1024, "u1")
print(pool.used_bytes(), gpumem.memory()["live"])
del early, late
pool.free_all_blocks()
print(pool.total_bytes())
cupy.empty(8192, "u1")
"""
    result = python("-c", code)
    assert result.stdout == "1536 1024\n0\n"
    assert "gpumem: out of memory" in result.stderr


def test_fork_after_import(python):
    code = """
import cupy, gpumem, os
if os.fork() == 0:
    x = cupy.empty(512, "u1")
    print(gpumem.memory()["live"])
else:
    os.wait()
"""
    result = python("-m", "gpumem", "-c", code)
    assert (result.stdout, result.stderr) == ("512\n", "")


def test_scripts_own_allocator_and_back(pool):
    own = cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(own.malloc)
    try:
        arrays = [empty(1)]
    finally:
        cupy.cuda.set_allocator(pool.malloc)
    arrays.append(empty(2))
    assert (own.used_bytes(), pool.used_bytes()) == (MIB, 2 * MIB)
    assert cupy.cuda.runtime.ipcGetMemHandle(arrays[0].data.ptr)


def test_hooks(pool):
    log, profile = io.StringIO(), cupy.cuda.memory_hooks.LineProfileHook()
    with cupy.cuda.memory_hooks.DebugPrintHook(log), profile:
        addresses = [empty(8).data.ptr for _ in range(2)]
    events = [json.loads(line) for line in log.getvalue().splitlines()]
    assert [event["hook"] for event in events] == ["alloc", "malloc", "free", "malloc", "free"]
    assert {event["mem_ptr"] for event in events} == set(addresses)
    report = io.StringIO()
    profile.print_report(report)
    assert report.getvalue().startswith(f"_root (16.00MB, {pool.total_bytes() / MIB:.2f}MB)")


def test_hooks_hear_of_an_earlier_arrays_free(pool):
    assert cupy.cuda.get_allocator() == pool.malloc
    x, log = empty(1), io.StringIO()
    address = x.data.ptr
    with cupy.cuda.memory_hooks.DebugPrintHook(log):
        del x
    event = json.loads(log.getvalue())
    assert (event["hook"], event["mem_ptr"], event["mem_size"], pool.used_bytes()) == ("free", address, MIB, 0)


@pytest.mark.parametrize("stream", [new_stream, lambda: cupy.cuda.Stream.ptds], ids=["new", "per-thread"])
@pytest.mark.parametrize("mode", ["Relaxed", "Global"])
def test_graph_keeps_its_temporaries(pool, stream, mode):
    with stream() as stream:
        a = filled(32, 1)
        a * 2 + 1
        pool.free_all_blocks()
        stream.begin_capture(getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
        b = a * 2 + 1
        graph = stream.end_capture()
        assert pool.used_bytes() == 64 * MIB
        pool.free_all_blocks()
        others = [filled(32, 9) for _ in range(3)]
        for value in (3, 4):
            a.fill(value)
            graph.launch()
            assert (b == 2 * value + 1).all()
        assert all((other == 9).all() for other in others)


def test_destroyed_graphs_memory_goes_back(pool):
    before = gpumem.memory()["reserved"]
    with new_stream() as stream:
        stream.begin_capture()
        empty(256).data.memset_async(0, MIB)
        graph = stream.end_capture()
        graph.launch()
        stream.synchronize()
    del graph
    await_graphs_end(pool, before)


def test_allocation_in_pytorchs_capture():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    a = filled(8, 1)
    a * 2 + 1
    with torch.cuda.graph(graph, stream=stream), cupy.cuda.Stream.from_external(stream):
        b = a * 2 + 1
    others = [filled(8, 9) for _ in range(3)]
    a.fill(3)
    graph.replay()
    assert (b == 7).all()
    assert all((other == 9).all() for other in others)


def test_shortage_on_another_thread_spares_a_capture(pool):
    a = filled(1, 1)
    cupy.add(a, a, out=a)
    pool.set_limit(size=80 * MIB)
    capturing, first, second = new_stream(), new_stream(), new_stream()
    cupy.cuda.Device().synchronize()
    addresses = []

    def pass_memory_between_streams():
        for stream in (first, second):
            with stream:
                addresses.append(empty(64).data.ptr)

    with capturing:
        capturing.begin_capture()
        cupy.add(a, a, out=a)
        thread = threading.Thread(target=pass_memory_between_streams)
        thread.start()
        thread.join()
        graph = capturing.end_capture()
        graph.launch()
        assert (len(addresses), int(a[0])) == (2, 4)


def test_per_thread_default_stream(python):
    code = """
import concurrent.futures, cupy, gpumem

def work(n):
    with cupy.cuda.Stream.null if n % 2 else cupy.cuda.Stream.ptds:
        return all(int((cupy.full(1 << 20, n) * 2 + 1).sum()) == (2 * n + 1) << 20 for _ in range(20))

print(work(0), all(concurrent.futures.ThreadPoolExecutor(4).map(work, range(16))), gpumem.memory()["peak_live"] > 0)
"""
    result = python("-m", "gpumem", "-c", code, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")
    assert (result.stdout, result.stderr) == ("True True True\n", "")


def test_threads_do_not_share_their_default_streams_memory(delay):
    result = empty(8)
    with cupy.cuda.Stream.ptds:
        x = filled(8, 1)
        delay()
        cupy.add(x, x, out=result)
        del x

    def overwrite():
        with cupy.cuda.Stream.ptds:
            filled(8, 9)

    thread = threading.Thread(target=overwrite)
    thread.start()
    thread.join()
    cupy.cuda.Device().synchronize()
    assert (result == 2).all()


@pytest.mark.parametrize("limit", [0, 256 * MIB])
def test_fork_and_join(pool, delay, main, limit):
    """The main stream's array is freed while one branch reads it. The other branch must not overwrite it."""
    left, right = new_stream(), new_stream()
    pool.set_limit(size=limit)
    with main:
        result, x = empty(64), filled(64, 1)
    cupy.cuda.Device().synchronize()
    with left:
        delay()
        cupy.add(x, x, out=result)
    del x
    with right:
        others = [filled(64, 9) for _ in range(3)]
    assert not left.done  # the host did not wait
    main.wait_event(left.record())
    main.wait_event(right.record())
    main.synchronize()
    del others
    assert (result == 2).all()


@pytest.mark.parametrize("limit", [0, 192 * MIB])
def test_double_buffering(pool, delay, main, limit):
    """Two streams take turns to load a batch for a third. Each waits for the third only before it allocates again."""
    loaders, compute = [main, new_stream()], new_stream()
    pool.set_limit(size=limit)
    with compute:
        total = filled(64, 0)
        consumed = [compute.record(), compute.record()]
    for step in range(6):
        with loaders[step % 2] as loader:
            loader.wait_event(consumed[step % 2])
            batch = filled(64, 1 << step)
            loader.synchronize()
        with compute:
            delay()
            cupy.add(total, batch, out=total)
            consumed[step % 2] = compute.record()
        del batch
    compute.synchronize()
    assert (total == 63).all()


def test_free_all_blocks_waits_for_another_streams_read(pool, delay):
    result, x = empty(64), filled(64, 1)
    cupy.cuda.Device().synchronize()
    with new_stream() as reader:
        delay()
        cupy.add(x, x, out=result)
    del x
    pool.free_all_blocks()
    assert reader.done
    assert (result == 2).all()


def test_new_stream_with_a_destroyed_ones_handle(delay):
    result, others, reused = empty(8), [], 0
    for n in range(1, 11):
        with new_stream() as stream:
            handle, x = stream.ptr, filled(8, n)
            delay()
            cupy.add(x, x, out=result)
        del x, stream
        # The handle is an address on the host's heap, so it comes back among the next streams, if not at once.
        while len(others) < 256 and not (others and others[-1].ptr == handle):
            others.append(new_stream())
        reused += others[-1].ptr == handle
        with others[-1]:
            filled(8, 100)
        cupy.cuda.Device().synchronize()
        assert (result == 2 * n).all()
        others.clear()
    assert reused


def test_streams_come_and_go_with_work_unfinished():
    totals = []
    for n in range(100):
        with new_stream():
            totals.append(cupy.full(MIB, n, dtype=cupy.int64).sum())
    cupy.cuda.Device().synchronize()
    assert [int(total) for total in totals] == [n * MIB for n in range(100)]


@pytest.mark.parametrize("wait", [lambda: cupy.cuda.Device().synchronize(), lambda: cupy.cuda.runtime.deviceSynchronize()])
def test_memory_passes_between_streams_after_a_device_wait(pool, wait):
    for stream in [new_stream() for _ in range(8)]:
        with stream:
            filled(256, 1)
        wait()
    assert pool.total_bytes() <= 512 * MIB


def test_trim_waits_for_the_device(delay):
    x = empty(1)
    with new_stream() as stream:
        delay()
    gpumem.trim()
    assert stream.done
    del x


def test_finalizer_in_a_cycle_still_has_its_array():
    seen = []

    class Owner:
        def __init__(self, array):
            self.array, self.cycle = array, self

        def __del__(self):
            filled(1, 9)
            seen.append(int(self.array[0]))

    Owner(filled(1, 1))
    gc.collect()
    assert seen == [1]
