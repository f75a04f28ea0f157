"""The rows that time one call. Each is a function that returns seconds, and leaves the process's settings as it found them."""

import contextlib
import ctypes
import functools
import itertools
import math
import random
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence

import cupy
import gpumem
import helper
import torch
import workloads
from torch import Tensor

Row = Callable[[], float]
Call = Callable[[], object]

MIB = 1 << 20
DEVICE = torch.device("cuda", 0)
EIGHT_COUNTS = (16, 32, 64, 128, 256, 512, 1024, 2048)


def on_gpumem() -> bool:
    return bool(torch.cuda.get_allocator_backend() == "gpumem")


def seconds(call: Call) -> float:
    """Repeats a call until that takes long enough to time."""
    call()
    count = 1
    while (elapsed := timeit.timeit(call, number=count)) < 0.01:
        count *= 3
    return elapsed / count


def once(call: Call) -> float:
    """Times a call and the work that it queues."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def timed(call: Call, within: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext) -> Row:
    def row() -> float:
        with within():
            return seconds(call)

    return row


def ours_or(ours: Call, peer: Call) -> Row:
    """Times a function of gpumem's package, and on another allocator the nearest that PyTorch has."""
    return lambda: seconds(ours if on_gpumem() else peer)


@functools.cache
def side_streams() -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream() for _ in range(8)]


def on_side_stream() -> contextlib.AbstractContextManager[object]:
    return torch.cuda.stream(side_streams()[0])  # type: ignore[no-any-return]


@contextlib.contextmanager
def limited(size: int) -> Iterator[None]:
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=1000)
    try:
        for _ in range(500):
            empty()
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


@contextlib.contextmanager
def in_new_pool() -> Iterator[None]:
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        yield


def crowd(count: int) -> list[object]:
    """Returns so many tensors on eight streams, with a freed one between each two, and a tenth as many of CuPy's arrays."""
    sizes = random.Random(0)
    tensors = []
    for stream in side_streams():
        with torch.cuda.stream(stream):
            tensors += [torch.empty(int(2 ** sizes.uniform(6, 18)), device=DEVICE) for _ in range(count // 4)]
    arrays = [cupy.empty(int(2 ** sizes.uniform(5, 17))) for _ in range(count // 5)]
    return [*tensors[::2], *arrays[::2]]


def empty() -> Tensor:
    return torch.empty(1024, device=DEVICE)


def pair(live: int, distinct: int = 0, largest: int = 4 * MIB) -> float:
    result: float = helper.load().pair_seconds(live, distinct, largest)
    if math.isnan(result):
        raise RuntimeError("the allocator threw the error above")
    return result


def pair_on_side_stream() -> float:
    with on_side_stream():
        return pair(100, 32, MIB)


def cupy_arithmetic() -> float:
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a = cupy.ones(1024)
        result = seconds(lambda: a * 2 + 1)
        stream.synchronize()
    return result


def emptied_step(empties: bool) -> float:
    """Returns the median of nine training steps."""
    on = {"device": DEVICE, "dtype": torch.bfloat16}
    blocks = [torch.nn.Sequential(torch.nn.Linear(2048, 8192, **on), torch.nn.GELU(), torch.nn.Linear(8192, 2048, **on)) for _ in range(8)]

    def step() -> None:
        x = torch.randn(8192, 2048, **on)
        for block in blocks:
            x = x + block(x)
        x.float().square().mean().backward()
        del x
        for block in blocks:
            block.zero_grad()
        if empties:
            torch.cuda.empty_cache()

    return statistics.median(once(step) for _ in range(9))


def emptied_step_under(limit: int) -> float:
    with limited(limit):
        return emptied_step(True)


def capture_eight(order: Sequence[int], one_pool: bool = True) -> float:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # or the last round's pools would be released in this one's time
    server = workloads.Graphs(order)
    if not one_pool:
        server.pool = None
    return once(server.capture)


def capture_tiny_operations() -> float:
    """Each graph has 1,000 kernels and as many allocations, as a language model's has."""
    pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in EIGHT_COUNTS]
    inputs, bias = [torch.ones(count, 256, device=DEVICE) for count in EIGHT_COUNTS], torch.ones(256, device=DEVICE)

    def capture() -> None:
        for graph, x in zip(graphs, inputs, strict=True):
            with torch.cuda.graph(graph, pool=pool):
                for _ in range(500):
                    x = x * 0.5 + bias

    return once(capture)


def small_graph() -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        empty().fill_(1)
    return graph


def replay() -> float:
    graph = small_graph()
    return seconds(graph.replay)


def streams_in_turn() -> float:
    streams = itertools.cycle(side_streams())

    def call() -> None:
        torch.cuda.set_stream(next(streams))
        empty()

    with on_side_stream():  # which restores the current stream
        return seconds(call)


def use_new_pool() -> None:
    with in_new_pool():
        empty()


def use_old_pool() -> float:
    pool = torch.cuda.MemPool()

    def call() -> None:
        with torch.cuda.use_mem_pool(pool):
            empty()

    return seconds(call)


def segments_of(pool_id: tuple[int, int]) -> list[dict[str, int]]:
    # PyTorch drops a reference to each number of the id, and on its own allocator would soon crash.
    for number in pool_id:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(number))
    return list(torch.cuda.memory_snapshot(pool_id))


def pool_snapshot() -> float:
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        empty()
    return seconds(lambda: segments_of(pool.id))


def grow_and_empty() -> None:
    torch.empty(256 * MIB, dtype=torch.uint8, device=DEVICE)
    torch.cuda.empty_cache()


def run_out_of_memory() -> None:
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(1 << 40, dtype=torch.uint8, device=DEVICE)


def wait_and_empty() -> None:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def cupy_grow_and_free() -> None:
    cupy.empty(256 * MIB, cupy.uint8)
    cupy.get_default_memory_pool().free_all_blocks()


def cupy_pool(method: str, *arguments: int) -> Row:
    return lambda: seconds(functools.partial(getattr(cupy.get_default_memory_pool(), method), *arguments))


def in_named_pool() -> float:
    """Times a tensor in a gpumem.Pool, or in a MemPool."""
    with gpumem.Pool("calls") if on_gpumem() else in_new_pool():
        return seconds(empty)


def sleep_and_wake() -> None:
    gpumem.sleep()
    gpumem.wake()


def off_and_on(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Moves tensors to the host at the first `next`, and back at the second."""
    for tensor in tensors:
        tensor.data = tensor.data.cpu()
    torch.cuda.empty_cache()
    yield
    for tensor in tensors:
        tensor.data = tensor.data.cuda()
    yield


def hand_over_small() -> float:
    tensors = [torch.ones(100_000, device=DEVICE) for _ in range(30)]
    return ours_or(sleep_and_wake, lambda: list(off_and_on(tensors)))()


def back_rows() -> float:
    """Times 300 more rows of 10 kB, which without gpumem takes a larger tensor and a copy."""
    start = 50_000
    cache = gpumem.elastic((10**7, 2500), torch.float32) if on_gpumem() else None
    if cache:
        cache.back(0, start)

    def grow(tensor: Tensor) -> None:
        for stop in range(start + 300, start + 6001, 300):
            if cache:
                cache.back(stop - 300, stop)
            else:
                tensor = torch.cat([tensor, torch.empty(300, 2500, device=DEVICE)])

    first = cache.tensor if cache else torch.empty(start, 2500, device=DEVICE)
    return once(lambda: grow(first)) / 20


def save_snapshot() -> float:
    path = str(helper.FOLDER / "snapshot")
    return ours_or(lambda: gpumem.save_snapshot(path), lambda: torch.cuda.memory._dump_snapshot(path))()


ALLOCATIONS: dict[str, Row] = {
    "From C++, 32 sizes of up to 1 MiB": lambda: pair(100, 32, MIB),
    "From C++, the same on a side stream": pair_on_side_stream,
    "From C++, 32 sizes of up to 4 MiB": lambda: pair(100, 32),
    "From C++, random sizes, 1 live block": lambda: pair(1),
    "From C++, random sizes, 1,000 live blocks": lambda: pair(1000),
    "`torch.empty`": timed(lambda: torch.empty(1024, device=DEVICE)),
    "`cupy.empty`, against CuPy's pool": timed(lambda: cupy.empty(1024)),
    "CuPy's `a*2+1` on a side stream": cupy_arithmetic,
}

EMPTYING: dict[str, Row] = {
    "Without `empty_cache`": lambda: emptied_step(False),
    "With `empty_cache`": lambda: emptied_step(True),
    "With `empty_cache`, under 7 GiB": lambda: emptied_step_under(7 << 30),
}

CAPTURES: dict[str, Row] = {
    "One pool, rising sizes": lambda: capture_eight(EIGHT_COUNTS),
    "One pool, falling sizes": lambda: capture_eight(EIGHT_COUNTS[::-1]),
    "A pool each": lambda: capture_eight(EIGHT_COUNTS, one_pool=False),
    "One pool, 1,000 tiny operations each": capture_tiny_operations,
}

OTHERS: dict[str, Row] = {
    "`torch.empty` on a side stream": timed(empty, on_side_stream),
    "`torch.empty` on eight streams in turn": streams_in_turn,
    "`torch.empty` of 64 MiB": timed(lambda: torch.empty(16 * MIB, device=DEVICE)),
    "`torch.empty` in a `MemPool`": timed(empty, in_new_pool),
    "`torch.empty` with history": timed(empty, recording),
    "`torch.empty`, `record_stream`": timed(lambda: empty().record_stream(side_streams()[0])),
    "`torch.empty` that runs out of memory": timed(run_out_of_memory),
    "`caching_allocator_alloc`, `_delete`": timed(lambda: torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(4096))),
    "`synchronize`": timed(torch.cuda.synchronize),
    "`empty_cache` of nothing": timed(torch.cuda.empty_cache),
    "`torch.empty` of 256 MiB, `empty_cache`": timed(grow_and_empty),
    "`ipc_collect`": timed(torch.cuda.ipc_collect),
    "`mem_get_info`": timed(torch.cuda.mem_get_info),
    "`memory_stats`": timed(torch.cuda.memory_stats),
    "`memory_stats_as_nested_dict`": timed(torch.cuda.memory_stats_as_nested_dict),
    "`memory_allocated`": timed(torch.cuda.memory_allocated),
    "`max_memory_reserved`": timed(torch.cuda.max_memory_reserved),
    "`memory_summary`": timed(torch.cuda.memory_summary),
    "`reset_peak_memory_stats`": timed(torch.cuda.reset_peak_memory_stats),
    "`reset_accumulated_memory_stats`": timed(torch.cuda.reset_accumulated_memory_stats),
    "`set_per_process_memory_fraction`": timed(lambda: torch.cuda.set_per_process_memory_fraction(1.0)),
    "`get_per_process_memory_fraction`": timed(lambda: torch.cuda.get_per_process_memory_fraction()),
    "`memory_snapshot`": timed(torch.cuda.memory_snapshot),
    "`_snapshot` with 1,000 events": timed(torch.cuda.memory._snapshot, recording),
    "A new `MemPool` with one tensor": timed(use_new_pool),
    "`use_mem_pool` with one tensor": use_old_pool,
    "`memory_snapshot` of one pool": pool_snapshot,
    "Capturing and deleting a small graph": timed(small_graph),
    "`CUDAGraph.replay`": replay,
    "`gpumem.memory`, against `memory_stats`": ours_or(gpumem.memory, torch.cuda.memory_stats),
    "`gpumem.trim`, against `synchronize` and `empty_cache`": ours_or(gpumem.trim, wait_and_empty),
    "`gpumem.set_limit`, against the fraction": ours_or(
        lambda: gpumem.set_limit(None), lambda: torch.cuda.set_per_process_memory_fraction(1.0)
    ),
    "`gpumem.save_snapshot`, against `_dump_snapshot`": save_snapshot,
    "`torch.empty` in a `gpumem.Pool`, against a `MemPool`": in_named_pool,
    "`gpumem.sleep`, `wake` with 12 MB more, against moving those": hand_over_small,
    "`back` of 3 MB in a cache of 500, against `cat`": back_rows,
    "`gpumem.set_headroom`, against `mem_get_info`": ours_or(lambda: gpumem.set_headroom(0), torch.cuda.mem_get_info),
    "CuPy's `Device.synchronize`": lambda: seconds(cupy.cuda.Device().synchronize),
    "CuPy's `malloc`": cupy_pool("malloc", 4096),
    "CuPy's `used_bytes`": cupy_pool("used_bytes"),
    "CuPy's `free_bytes`": cupy_pool("free_bytes"),
    "CuPy's `total_bytes`": cupy_pool("total_bytes"),
    "CuPy's `n_free_blocks`": cupy_pool("n_free_blocks"),
    "CuPy's `set_limit`": cupy_pool("set_limit", 0),
    "CuPy's `free_all_blocks` of nothing": cupy_pool("free_all_blocks"),
    "`cupy.empty` of 256 MiB, `free_all_blocks`": timed(cupy_grow_and_free),
}

TABLES = {"calls": ALLOCATIONS, "emptying": EMPTYING, "captures": CAPTURES, "others": OTHERS, "crowded": OTHERS}
