"""Sleep, pools, elastic tensors and budgets."""

import gc
import resource
import threading

import cupy
import gpumem
import pytest
import torch

MIB = 1 << 20


@pytest.fixture(autouse=True)
def awake(returns_all_memory):
    yield
    gpumem.set_limit(None)
    gpumem.wake()
    gpumem.trim()


def mlp(width=512):
    return torch.nn.Sequential(torch.nn.Linear(width, 4 * width), torch.nn.GELU(), torch.nn.Linear(4 * width, width)).cuda()


def captured(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def nap():
    gpumem.sleep()
    assert gpumem.memory()["reserved"] == 0
    gpumem.wake()


def test_training_and_graphs_have_the_same_bits_with_a_sleep_between_steps():
    def run(between):
        torch.manual_seed(0)
        model, x = mlp(), torch.randn(4096, 512, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters())
        graph, output = captured(torch.no_grad()(lambda: model(x)))
        results = []
        for rows in (4096, 1000, 9000, 3000, 12000, 500):
            model(torch.randn(rows, 512, device="cuda")).square().mean().backward()
            between()
            optimizer.step()
            optimizer.zero_grad()
            between()
            graph.replay()
            results.append(output.cpu())
        return torch.stack(results)

    assert torch.equal(run(nap), run(lambda: None))


def test_compiled_graphs_replay_after_a_wake():
    model, x = mlp(), torch.randn(64, 512, device="cuda")
    compiled = torch.compile(model, backend="cudagraphs")
    with torch.no_grad():
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            want = compiled(x).clone()
        nap()
        torch.compiler.cudagraph_mark_step_begin()
        assert torch.equal(compiled(x), want)


def test_a_freed_output_is_still_read_by_address():
    x, pool = torch.ones(MIB, device="cuda"), torch.cuda.graph_pool_handle()
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first, pool=pool):
        middle = x * 3
    with torch.cuda.graph(second, pool=pool):
        result = middle + 1
    del middle
    first.replay()
    nap()
    second.replay()
    assert (result == 4).all()


def test_what_is_refused_in_sleep_and_a_wake_with_no_room():
    x, dropped = torch.arange(16 * MIB, device="cuda"), torch.ones(MIB, device="cuda")
    graph, total = captured(x.sum)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum()
        with pytest.raises(gpumem.Error, match="captur"):
            gpumem.sleep()
    gpumem.sleep()
    for refused in (graph.replay, lambda: torch.empty(1, device="cuda"), lambda: cupy.empty(1)):
        with pytest.raises(RuntimeError, match="wake it first"):
            refused()
    del dropped
    gpumem.set_limit(8 * MIB)
    with pytest.raises(gpumem.OutOfMemoryError):
        gpumem.wake()
    gpumem.set_limit(None)
    gpumem.wake()
    graph.replay()
    assert total.item() == 16 * MIB * (16 * MIB - 1) // 2


def test_what_stays_is_named_and_usable(own_allocator):
    with gpumem.Pool("buckets", plain=True):
        plain = torch.ones(MIB, device="cuda")
    assert len(cupy.cuda.runtime.ipcGetMemHandle(plain.data_ptr())) == 64
    pool = torch.cuda.MemPool(own_allocator[0])
    with torch.cuda.use_mem_pool(pool):
        custom = torch.ones(MIB, device="cuda")
    stayed = gpumem.sleep().stayed
    assert stayed.pop("plain pools") == 4 * MIB
    assert [("of their own" in reason, size) for reason, size in stayed.items()] == [(True, own_allocator[1].value)]
    assert plain.add_(custom).cpu().eq(2).all()


def test_nccl_registers_a_plain_pools_tensors_and_uses_them_across_a_sleep(launch):
    code = """
import ctypes, gpumem, torch, torch.distributed as dist

device = torch.device("cuda", 0)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
communicator = ctypes.c_void_p(dist.group.WORLD._get_backend(device)._comm_ptr())
nccl, driver = ctypes.CDLL("libnccl.so.2"), ctypes.CDLL("libcuda.so.1")

def can_pass_to_peers(tensor):  # as NCCL does with a registered buffer, by cudaIpcGetMemHandle
    capable, is_legacy_ipc_capable = ctypes.c_int(), 10
    assert driver.cuPointerGetAttribute(ctypes.byref(capable), is_legacy_ipc_capable, ctypes.c_void_p(tensor.data_ptr())) == 0
    return bool(capable.value)

with gpumem.Pool("buckets", plain=True):
    sent, received = torch.arange(3 << 20, device=device), torch.zeros(3 << 20, dtype=torch.int64, device=device)
handles = [ctypes.c_void_p(), ctypes.c_void_p()]
for tensor, handle in zip((sent, received), handles):
    address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
    assert nccl.ncclCommRegister(communicator, address, size, ctypes.byref(handle)) == 0
    assert handle.value and can_pass_to_peers(tensor)
assert not can_pass_to_peers(torch.ones(1, device=device))
right = []
for _ in range(2):
    dist.all_gather_into_tensor(received, sent.add_(1))
    right.append(torch.equal(received, sent))
    gpumem.sleep()
    gpumem.wake()
assert [nccl.ncclCommDeregister(communicator, handle) for handle in handles] == [0, 0]
dist.destroy_process_group()
print(right, int(received[0]))
"""
    assert launch(code).last == "[True, True] 2"


def test_workspaces_stay_out_of_a_pool_whose_sleep_stops_only_its_graphs():
    x = torch.ones(512, 512, device="cuda")
    with gpumem.Pool("model", read_only=True) as weights:
        model = mlp().requires_grad_(False)
        live = weights.memory()["live"]
        for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                model(x @ x)
        assert weights.memory()["live"] == live
    torch.cuda.synchronize()
    (using, output), (other, product) = captured(lambda: model(x)), captured(lambda: x @ x)
    weights.sleep()
    with pytest.raises(gpumem.Error, match='uses pool "model"'):
        using.replay()
    other.replay()
    assert torch.equal(torch.nn.functional.linear(x, x, x[0]), product + 1)
    weights.wake()

    update = mlp()
    model.load_state_dict(update.state_dict())
    weights.sleep()
    weights.wake()
    using.replay()
    assert torch.equal(output, update(x))
    weights.close()


def test_pools_serve_both_libraries_on_the_thread_that_entered():
    held = []
    with gpumem.Pool("outer", limit=16 * MIB) as outer:
        held += [torch.ones(MIB, device="cuda"), cupy.ones(MIB, cupy.float32)]
        with gpumem.Pool("inner") as inner:
            held.append(torch.ones(8 * MIB, device="cuda"))
        thread = threading.Thread(target=lambda: held.append(torch.ones(8 * MIB, device="cuda")))
        thread.start(), thread.join()
        with pytest.raises(torch.OutOfMemoryError, match="outer"):
            torch.ones(4 * MIB, device="cuda")
    assert (outer.memory()["live"], inner.memory()["live"]) == (8 * MIB, 32 * MIB)
    assert gpumem.sleep(discard=[inner]).saved < 64 * MIB
    gpumem.wake()
    assert held[0].sum().item() == held[1].sum().item() == MIB


def test_cupys_graph_and_elastic_array_survive_a_sleep():
    cache = gpumem.elastic((1 << 20, 1024), cupy.float32)
    cache.back(0, 1000)
    rows = cache.tensor[:1000]
    rows[:] = 1
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        rows += rows * 2
        stream.begin_capture()
        rows += rows * 2
        graph = stream.end_capture()
        gpumem.sleep()
        with pytest.raises(gpumem.Error, match="wake it first"):
            graph.launch()
        gpumem.wake()
        graph.launch()
        assert (rows == 9).all()


def test_a_view_keeps_an_elastic_tensor():
    before = gpumem.memory()["reserved"]
    cache = gpumem.elastic((1 << 20, 1024), torch.float32)
    cache.back(0, 1024)
    view = cache.tensor[:1024].fill_(2)
    del cache
    gc.collect()
    gpumem.trim()
    assert view.cpu().eq(2).all()
    del view
    gpumem.trim()
    assert gpumem.memory()["reserved"] == before


def test_200_rounds_do_not_grow():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())

    def rounds(count):
        for i in range(count):
            model(torch.randn(1000 + 3000 * (i % 5), 512, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            nap()
        with open("/proc/self/statm") as pages:
            addresses, resident = (int(count) * resource.getpagesize() for count in pages.read().split()[:2])
        return gpumem.memory()["reserved"], addresses, resident

    first = rounds(30)
    device, addresses, host = (after - before for before, after in zip(first, rounds(200), strict=True))
    print(f"200 rounds added {device} bytes of the device, {host} of the host and {addresses} of addresses")
    assert device <= 0 and host <= 16 * MIB and addresses <= 256 * MIB  # Go and glibc take addresses 64 MiB at a time
