import pytest
import torch

MIB = 1 << 20


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_2000_pools_can_be_sized():
    pools = [torch.cuda.MemPool() for _ in range(2000)]
    kept = []
    for size, pool in enumerate(pools, start=1):
        with torch.cuda.use_mem_pool(pool):
            kept.append(empty(size))
    assert [sum(segment["requested_size"] for segment in pool.snapshot()) for pool in pools] == list(range(1, 2001))


@pytest.mark.parametrize("own", [False, True])
def test_use_on_oom(limit, own_allocator, own):
    pool = torch.cuda.MemPool(own_allocator[0] if own else None, use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = empty(64 * MIB).data_ptr()
    limit(0)
    x = empty(64 * MIB)
    assert x.data_ptr() == address
    with pytest.raises(torch.OutOfMemoryError):
        empty(64 * MIB)
    del x


def test_pool_with_its_own_allocator_gets_that_memory(own_allocator):
    allocator, served = own_allocator
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        x = empty(32 * MIB)
        raw = torch.cuda.caching_allocator_alloc(16 * MIB)
    assert served.value == sum(segment["total_size"] for segment in pool.snapshot()) == 48 * MIB
    assert {segment["address"] for segment in pool.snapshot()} == {x.data_ptr(), raw}
    torch.cuda.caching_allocator_delete(raw)
    del x, pool
    assert served.value == 0


def test_pool_with_its_own_allocator_shares_the_limit(limit, own_allocator):
    pool = torch.cuda.MemPool(own_allocator[0])
    limit(300 * MIB)
    ours = empty(200 * MIB)
    with torch.cuda.use_mem_pool(pool):
        with pytest.raises(torch.OutOfMemoryError):
            empty(200 * MIB)
        del ours
        theirs = empty(200 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        empty(200 * MIB)
    del theirs, pool
    assert empty(200 * MIB).fill_(1)[-1].item() == 1


def test_pool_with_its_own_allocator_is_in_the_history(own_allocator):
    pool = torch.cuda.MemPool(own_allocator[0])
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
    try:
        empty(1000)
        with torch.cuda.use_mem_pool(pool):
            empty(2000)
        empty(3000)
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert sorted(event["size"] for event in trace if event["action"] == "alloc") == [1000, 2000, 3000]


def test_nccl_registers_pools_that_grow(launch, allocator_library):
    code = """
import os, torch, torch.distributed as dist

device = torch.device("cuda", 0)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
backend, right = dist.group.WORLD._get_backend(device), []
own = torch.cuda.memory.CUDAPluggableAllocator(os.environ["LIBRARY"], "take", "give")
for pool in (torch.cuda.MemPool(), torch.cuda.MemPool(own.allocator())):
    with torch.cuda.use_mem_pool(pool):
        tensors = [torch.full((3 << 20,), 1.0, device=device) for _ in range(8)]
    backend.register_mem_pool(pool)
    del tensors[::2]
    with torch.cuda.use_mem_pool(pool):
        tensors += [torch.full((size << 20,), 1.0, device=device) for size in (10, 70)]
    for x in tensors:
        gathered = torch.empty_like(x)
        dist.all_reduce(x)
        dist.all_gather_into_tensor(gathered, x)
        right.append(bool((gathered == 1).all()))
    backend.deregister_mem_pool(pool)
    right.append(len(pool.snapshot()) > 0)
    del tensors, x
del pool
dist.destroy_process_group()
print(set(right))
"""
    result = launch(code, LIBRARY=allocator_library)
    assert result.last == "{True}"
    assert result.stderr.count("leaves a plain MemPool unregistered") == 1
