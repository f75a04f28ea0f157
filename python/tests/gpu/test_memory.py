import pickle
import time

import pytest
import torch

MIB = 1 << 20


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_peaks_are_exact_across_streams():
    before = torch.cuda.memory_allocated()
    for stream in [torch.cuda.Stream() for _ in range(3)]:
        with torch.cuda.stream(stream):
            empty(10 * MIB - 1)
    assert torch.cuda.max_memory_allocated() - before == 10 * MIB
    assert torch.cuda.max_memory_reserved() >= 10 * MIB
    assert torch.accelerator.memory_allocated() == before
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_out_of_memory_explains_itself(limit):
    limit(128 * MIB)
    kept = empty(100 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate 100\.00 MiB.*gpumem.*limit"):
        empty(100 * MIB)
    del kept
    assert empty(100 * MIB).fill_(1)[-1].item() == 1


def test_cudnn_autotunes_under_a_limit(limit):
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


def test_statistics_show_the_layout():
    before = torch.cuda.memory_stats()
    tensors = [empty(3 * MIB // 2) for _ in range(64)] + [empty(100)]
    del tensors[::2]
    torch.cuda.empty_cache()
    stats = torch.cuda.memory_stats()
    assert stats["inactive_split_bytes.all.current"] >= 32 * MIB
    assert stats["inactive_split.all.current"] >= 16
    assert stats["num_device_alloc"] - before["num_device_alloc"] == stats["segment.all.allocated"] - before["segment.all.allocated"] > 0
    assert stats["reserved_bytes.all.allocated"] - before["reserved_bytes.all.allocated"] >= 96 * MIB
    for key in [key for key in stats if ".all." in key and not key.endswith("peak")]:
        assert stats[key] == stats[key.replace(".all.", ".small_pool.")] + stats[key.replace(".all.", ".large_pool.")], key
    del tensors
    torch.cuda.empty_cache()
    assert torch.cuda.memory_stats()["num_device_free"] > stats["num_device_free"]


def test_empty_cache_with_nothing_to_free_does_not_wait():
    kept = empty(64 * MIB)
    torch.cuda.empty_cache()
    torch.cuda._sleep(2_000_000_000)
    start = time.perf_counter()
    torch.cuda.empty_cache()
    assert time.perf_counter() - start < 0.1
    assert not torch.cuda.current_stream().query()
    del kept


def test_caching_can_be_turned_off():
    before = torch.cuda.memory_allocated()
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        x = torch.ones(MIB, device="cuda")
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    assert (torch.cuda.memory_allocated(), x.sum().item()) == (before, MIB)
