import ctypes
import pickle
import subprocess

import pytest
import torch

MIB = 1 << 20


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def limit(size):
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])


def test_peaks_are_exact_across_streams():
    before = torch.cuda.memory_allocated()
    for stream in [torch.cuda.Stream() for _ in range(3)]:
        with torch.cuda.stream(stream):
            empty(10 * MIB - 1)
    assert torch.cuda.max_memory_allocated() - before == 10 * MIB
    assert torch.cuda.max_memory_reserved() >= 10 * MIB
    assert torch.accelerator.memory_allocated() == before
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_out_of_memory_explains_itself():
    limit(128 * MIB)
    kept = empty(100 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate 100\.00 MiB.*gpumem.*limit"):
        empty(100 * MIB)
    del kept
    assert empty(100 * MIB).fill_(1)[-1].item() == 1


def test_record_stream_delays_reuse():
    side = torch.cuda.Stream()
    x = torch.ones(MIB, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        total = x.sum()
    x.record_stream(side)
    del x
    torch.zeros(MIB, device="cuda")
    side.synchronize()
    assert total.item() == MIB


def test_external_stream_may_be_destroyed():
    handle = ctypes.c_void_p()
    for _ in range(20):
        torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            x = torch.ones(8 * MIB, device="cuda")
            assert (x + x).sum().item() == 16 * MIB
        torch.cuda.check_error(torch.cuda.cudart().cudaStreamDestroy(handle.value))
        del x
        empty(64 * MIB)


def test_cudnn_autotunes_under_a_limit():
    limit(256 * MIB)
    conv, x = torch.nn.Conv2d(64, 64, 3).cuda(), torch.randn(16, 64, 56, 56, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        y = conv(x)
        y.sum().backward()
    torch.testing.assert_close(y.cpu(), conv.cpu()(x.cpu()), rtol=1e-3, atol=1e-3)


def test_profiler_sees_memory():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        empty(3 * MIB)
    assert {event.device_memory_usage for event in profile.events()} >= {3 * MIB, -3 * MIB}


def test_history_has_pythons_stacks(tmp_path):
    def make_the_tensor():
        return empty(12345)

    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        kept = make_the_tensor()
        torch.cuda.memory._dump_snapshot(str(tmp_path / "run.pickle"))
    finally:
        torch.cuda.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "run.pickle").read_bytes())
    [block] = [b for segment in snapshot["segments"] for b in segment["blocks"] if b["address"] == kept.data_ptr()]
    [event] = [e for e in snapshot["device_traces"][0] if e["action"] == "alloc"]
    assert block["requested_size"] == event["size"] == 12345
    assert block["frames"][1]["name"] == event["frames"][1]["name"] == "make_the_tensor"
    assert sum(segment["total_size"] for segment in snapshot["segments"]) == torch.cuda.memory_reserved()


def test_stack_outlasts_the_history_but_not_its_tensor():
    def frames_at(address):
        return [b["frames"] for segment in torch.cuda.memory_snapshot() for b in segment["blocks"] if b["address"] == address]

    torch.cuda.memory._record_memory_history(stacks="python")
    x = empty(MIB)
    torch.cuda.memory._record_memory_history(None)
    address = x.data_ptr()
    assert frames_at(address)[0][0]["name"] == "empty"
    del x
    x = empty(MIB)
    assert (x.data_ptr(), frames_at(address)) == (address, [[]])


def test_2000_pools_can_be_sized():
    pools = [torch.cuda.MemPool() for _ in range(2000)]
    kept = []
    for size, pool in enumerate(pools, start=1):
        with torch.cuda.use_mem_pool(pool):
            kept.append(empty(size))
    assert [sum(segment["requested_size"] for segment in pool.snapshot()) for pool in pools] == list(range(1, 2001))


def test_use_on_oom():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = empty(64 * MIB).data_ptr()
    limit(0)
    assert empty(64 * MIB).data_ptr() == address


def test_pool_with_its_own_allocator_gets_that_memory(tmp_path):
    source = """
        #include <stddef.h>
        int cudaMalloc(void **, size_t), cudaFree(void *);
        size_t served;
        void *take(size_t size, int device, void *stream) { void *p = 0; cudaMalloc(&p, size); served += size; return p; }
        void give(void *p, size_t size, int device, void *stream) { cudaFree(p); served -= size; }
    """
    library = str(tmp_path / "own.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "take", "give")
    served = ctypes.c_size_t.in_dll(ctypes.CDLL(library), "served")
    pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        x = empty(32 * MIB)
    assert served.value == sum(segment["total_size"] for segment in pool.snapshot()) == 32 * MIB
    del x, pool
    assert served.value == 0


def test_another_allocator_is_refused():
    with pytest.raises(RuntimeError, match="change_current_allocator"):
        torch.cuda.memory.change_current_allocator(torch.cuda.memory._CUDAAllocator(None))
