"""Scripts that rely on PyTorch's rule: a freed block goes only to its own stream. None calls record_stream unless it says so."""

import ctypes

import pytest
import torch

MIB = 1 << 20
DELAY = 200_000_000  # cycles, about 0.1 s


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.fixture(autouse=True)
def kernels_are_loaded():
    """Loading a kernel waits for the device, which would hide a race."""
    torch.cuda._sleep(1)
    for size in (8, 16 * MIB):
        torch.full((size,), 1.0, device="cuda").max()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def test_record_stream_delays_reuse():
    side = torch.cuda.Stream()
    x = torch.ones(MIB, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY)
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


@pytest.mark.parametrize("way_out", ["room to spare", "a limit", "empty_cache"])
def test_branch_reads_a_tensor_that_is_freed_before_the_join(limit, way_out):
    reader, writer = torch.cuda.Stream(), torch.cuda.Stream()
    x = torch.full((32 * MIB,), 1.0, device="cuda")
    if way_out == "a limit":
        limit(64 * MIB)  # so the writer can have only the memory of x
    torch.cuda.synchronize()
    with torch.cuda.stream(reader):
        torch.cuda._sleep(DELAY)
        seen = x.max()
    del x
    if way_out == "empty_cache":
        torch.cuda.empty_cache()
    with torch.cuda.stream(writer):
        written = torch.full((32 * MIB,), 2.0, device="cuda")
    if way_out == "a limit":
        assert not reader.query(), "the host has waited"
    torch.cuda.synchronize()
    assert (seen.item(), written.min().item()) == (1, 2)


@pytest.mark.parametrize("room", [None, 128 * MIB])
def test_double_buffered_uploads(limit, room):
    layers = [torch.full(((12 - n % 5) * MIB,), float(n)).pin_memory() for n in range(10)]
    uploaders, done, seen = [torch.cuda.Stream(), torch.cuda.Stream()], [torch.cuda.Event(), torch.cuda.Event()], []
    if room:
        limit(room)
    for n, layer in enumerate(layers):
        with torch.cuda.stream(uploaders[n % 2]):
            done[n % 2].wait()  # for the use of this stream's last upload
            weights = layer.cuda(non_blocking=True)
        uploaders[n % 2].synchronize()
        torch.cuda._sleep(DELAY // 5)
        seen.append(weights.max())
        done[n % 2].record()
        del weights
    assert [each.item() for each in seen] == list(range(10))


@pytest.mark.parametrize("synchronize", [torch.cuda.synchronize, torch.accelerator.synchronize])
def test_memory_passes_between_streams_after_the_scripts_own_wait(synchronize):
    before = torch.cuda.memory_reserved()
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        with torch.cuda.stream(stream):
            empty(512 * MIB)
        synchronize()
    assert torch.cuda.max_memory_reserved() - before < 700 * MIB


def test_dynamo_traces_a_wait():
    def work(x):
        x = x + 1
        torch.cuda.synchronize()
        torch.accelerator.synchronize()
        return x * 2

    assert torch.compile(work, backend="eager")(torch.ones(1, device="cuda")).item() == 4


def test_fsdp2_near_its_limit(launch):
    code = """
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

def train(room):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(2500, 2500), torch.nn.LayerNorm(2500)) for _ in range(16)]).cuda()
    for module in [*model, model]:
        fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.cuda.reset_peak_memory_stats()
    for step, rows in enumerate([3000, 1700, 2900, 2100, 3000, 1500, 2600, 2950, 1900, 3000]):
        loss = model(torch.randn(rows, 2500, device="cuda")).sin().mean()
        loss.backward()
        loss.item()
        torch.cuda._sleep(100_000_000)  # the gradients are read long after their own stream has finished
        optimizer.step()
        optimizer.zero_grad()
        if step == 0 and room:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(room * torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1])
    return [p.to_local().cpu() for p in model.parameters()]

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
tight = train(1.04)
torch.cuda.set_per_process_memory_fraction(1.0)
print(all(map(torch.equal, tight, train(None))))
dist.destroy_process_group()
"""
    assert launch(code).last == "True"
