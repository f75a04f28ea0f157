import contextlib
import copy
import ctypes
import gc
import subprocess

import pytest
import torch
from gpumem import _build

MIB = 1 << 20


def captured(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = work()
    return graph, result


def test_graphs_of_a_pool_share_memory():
    pool, graphs = torch.cuda.graph_pool_handle(), []
    for n in range(1, 9):
        graphs.append(captured(lambda n=n: torch.ones(n * 8 * MIB, device="cuda").sum(), pool))
    for n, (graph, total) in enumerate(graphs, start=1):
        graph.replay()
        assert total.item() == n * 8 * MIB
    assert sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(pool)) < 1.1 * 256 * MIB


def test_capture_into_a_pool_whose_graphs_are_gone():
    pool = torch.cuda.graph_pool_handle()
    graph, first = captured(lambda: torch.full((MIB,), 1.0, device="cuda"), pool)
    graph.replay()
    del graph
    graph, second = captured(lambda: torch.full((MIB,), 2.0, device="cuda"), pool)
    graph.replay()
    assert (first.sum().item(), second.sum().item()) == (MIB, 2 * MIB)


@pytest.mark.parametrize("allocates", [True, False])
def test_freed_input_gives_right_results(allocates):
    inputs, y = [torch.ones(4 * MIB, device="cuda")], torch.zeros(4 * MIB, device="cuda")
    graph, _ = captured(lambda: y.add_(inputs[0] * 1 if allocates else inputs[0]))
    inputs.clear()
    others = [torch.full((4 * MIB,), 7.0, device="cuda") for _ in range(4)]
    torch.cuda.empty_cache()
    graph.replay()
    assert y.max().item() == 1
    assert all(other.min().item() == 7 for other in others)


def test_input_returns_with_its_graph_while_the_pool_lives():
    first, _ = captured(lambda: torch.ones(1, device="cuda"))
    inputs = [torch.ones(64 * MIB, device="cuda")]
    second, _ = captured(lambda: inputs[0].sum(), first.pool())
    inputs.clear()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    del second
    gc.collect()
    torch.cuda.empty_cache()
    assert held - torch.cuda.memory_reserved() > 200 * MIB


def test_memory_that_a_graph_keeps_is_explained(launch):
    code = """
import torch, warnings
weights, graph = torch.ones(1 << 26, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    total = weights.sum()
weights = weights.cpu()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torch.cuda.empty_cache()
    torch.cuda.empty_cache()
print(*[warning.message for warning in caught], len(caught))
torch.cuda.set_per_process_memory_fraction((400 << 20) / torch.cuda.mem_get_info()[1])
try:
    weights.cuda()
except torch.OutOfMemoryError as error:
    print(repr(error))
"""
    warning, error = launch(code).stdout.splitlines()
    assert "256.00 MiB" in warning and "Delete those graphs" in warning and warning.endswith(" 1")
    assert "256" in error.partition("gpumem")[2] and "graph" in error


def test_failed_capture_is_cleaned_up(launch):
    # PyTorch's random generator stays in capture mode, so this has a process to itself.
    code = """
import torch
try:
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x = torch.ones(1 << 26, device="cuda")
        x.sum().item()
except RuntimeError:
    del x
torch.cuda.empty_cache()
print(torch.cuda.memory_reserved() < 1 << 26, torch.ones(4, device="cuda").sum().item())
"""
    assert launch(code).last == "True 4.0"


def test_capture_with_a_fork_and_a_mem_pool():
    side, pool = torch.cuda.Stream(), torch.cuda.MemPool()

    def work():
        x = torch.ones(MIB, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x * 2
            x.record_stream(side)
        del x
        with torch.cuda.use_mem_pool(pool):
            z = torch.full((MIB,), 3.0, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        return (y + z).sum()

    graph, total = captured(work)
    graph.replay()
    assert total.item() == 5 * MIB


@pytest.mark.parametrize("own", [False, True])
def test_routing_to_the_graphs_pool_may_pause(own_allocator, own):
    graph_pool, other = torch.cuda.graph_pool_handle(), torch.cuda.MemPool(own_allocator[0] if own else None)
    inputs = [torch.ones(MIB, device="cuda")]

    def work():
        x = inputs[0] * 2
        for _ in range(2):
            torch._C._cuda_endAllocateToPool(0, graph_pool)
            with torch.cuda.use_mem_pool(other):
                y = x + 1
            torch._C._cuda_beginAllocateCurrentThreadToPool(0, graph_pool)
            torch._C._cuda_releasePool(0, graph_pool)  # each beginning counts as a use of the pool
            x = y * 2
        return x, y

    def lies_in(tensor, pool):
        return any(0 <= tensor.data_ptr() - segment["address"] < segment["total_size"] for segment in torch.cuda.memory_snapshot(pool))

    graph, (x, y) = captured(work, graph_pool)
    inputs.clear()
    later = torch.full((MIB,), 9.0, device="cuda")
    graph.replay()
    assert (x.min().item(), x.max().item(), later.min().item()) == (14, 14, 9)
    assert lies_in(x, graph_pool) and lies_in(y, other.id)
    del graph, x, y


def test_tensor_of_another_allocator_is_freed_during_a_capture(own_allocator):
    pool = torch.cuda.MemPool(own_allocator[0])
    with torch.cuda.use_mem_pool(pool):
        inputs = [torch.ones(MIB, device="cuda")]

    def work():
        inputs[0].record_stream(torch.cuda.current_stream())
        return inputs.pop().sum()

    graph, total = captured(work)
    graph.replay()
    assert total.item() == MIB
    del pool  # which waits for the pool's events
    assert own_allocator[1].value == 0


class DriverGraph:
    """A graph that is captured by CUDA's own calls, of which PyTorch knows nothing."""

    def __init__(self, stream):
        self.driver, self.stream, self.executable = ctypes.CDLL("libcuda.so.1"), stream, ctypes.c_void_p()

    @contextlib.contextmanager
    def capture(self):
        handle, graph = ctypes.c_void_p(self.stream.cuda_stream), ctypes.c_void_p()
        assert self.driver.cuStreamBeginCapture_v2(handle, 0) == 0
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            assert self.driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
        assert self.driver.cuGraphInstantiateWithFlags(ctypes.byref(self.executable), graph, ctypes.c_uint64(0)) == 0
        assert self.driver.cuGraphDestroy(graph) == 0

    def launch_and_destroy(self):
        torch.cuda.synchronize()
        assert self.driver.cuGraphLaunch(self.executable, ctypes.c_void_p(self.stream.cuda_stream)) == 0
        torch.cuda.synchronize()
        assert self.driver.cuGraphExecDestroy(self.executable) == 0


@pytest.mark.parametrize("allocates", [False, True])
def test_capture_by_cudas_own_calls_survives_another_streams_miss(allocates):
    graph, other = DriverGraph(torch.cuda.Stream()), torch.cuda.Stream()
    x = torch.ones(8 * MIB, device="cuda")
    with torch.cuda.stream(graph.stream):
        torch.empty(64 * MIB, device="cuda")  # leaves a block for the miss to look at
    with graph.capture():
        x.add_((x * 2) * 2 if allocates else x)
        with torch.cuda.stream(other):
            torch.empty(64 * MIB, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 256 * MIB
    with torch.cuda.stream(graph.stream):
        later = [torch.full((8 * MIB,), 7.0, device="cuda") for _ in range(4)]
    graph.launch_and_destroy()
    assert x.min().item() == x.max().item() == (5 if allocates else 2)
    assert all(each.min().item() == 7 for each in later)


def test_captures_by_cudas_own_calls_under_a_mem_pool():
    stream, pool = torch.cuda.Stream(), torch.cuda.MemPool()
    graphs, x = [DriverGraph(stream), DriverGraph(stream)], torch.ones(MIB, device="cuda")
    with torch.cuda.use_mem_pool(pool):
        for graph in graphs:
            with graph.capture():
                x.add_(x * 2)
    torch.cuda.empty_cache()
    for graph in graphs:
        graph.launch_and_destroy()
    assert x.min().item() == x.max().item() == 9


def test_body_of_a_conditional_node_keeps_its_memory(launch, tmp_path):
    # These are the steps of torch.cond under a capture, which 2.11 and earlier do not take themselves.
    source = tmp_path / "node.cpp"
    source.write_text("""
#include <cuda_runtime_api.h>
#pragma GCC visibility push(default)
#if CUDART_VERSION >= 13000
#define NO_EDGES nullptr,
#else
#define NO_EDGES
#endif
extern "C" int begin_body(cudaStream_t parent, cudaStream_t body) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  const cudaGraphNode_t* before;
  size_t count;
  cudaGraphNode_t node;
  cudaGraphNodeParams params{};
  params.type = cudaGraphNodeTypeConditional;
  params.conditional.type = cudaGraphCondTypeIf;
  params.conditional.size = 1;
  cudaStreamGetCaptureInfo(parent, &status, nullptr, &graph, &before, NO_EDGES &count);
  cudaGraphConditionalHandleCreate(&params.conditional.handle, graph, 1, cudaGraphCondAssignDefault);
  if (int error = cudaGraphAddNode(&node, graph, before, NO_EDGES count, &params)) return error;
  cudaStreamUpdateCaptureDependencies(parent, &node, NO_EDGES 1, cudaStreamSetCaptureDependencies);
  return cudaStreamBeginCaptureToGraph(body, params.conditional.phGraph_out[0], nullptr, nullptr, 0, cudaStreamCaptureModeGlobal);
}
extern "C" int end_body(cudaStream_t body) { return cudaStreamEndCapture(body, nullptr); }
""")
    subprocess.run([*_build.command(source, torch), "-o", tmp_path / "node.so"], check=True)
    code = """
import ctypes, time, torch
node, body, pool = ctypes.CDLL("./node.so"), torch.cuda.Stream(), torch.cuda.graph_pool_handle()
graph, x = torch.cuda.CUDAGraph(), torch.ones(1 << 24, device="cuda")

def route_again():
    torch._C._cuda_endAllocateToPool(0, pool)
    torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)

with torch.cuda.graph(graph, pool=pool):
    x.add_(x * 1)
    route_again()
    assert node.begin_body(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_void_p(body.cuda_stream)) == 0
    with torch.cuda.stream(body):
        x.add_((x * 2) * 2)
    assert node.end_body(ctypes.c_void_p(body.cuda_stream)) == 0
    route_again()
    x.add_(x * 1)
time.sleep(0.2)  # CUDA reports a destroyed graph from another thread
torch.cuda.synchronize()
torch.cuda.empty_cache()
later = [torch.full_like(x, 7) for _ in range(8)]
graph.replay()
graph.replay()
print(x.min().item(), x.max().item(), {(each.min().item(), each.max().item()) for each in later})
"""
    assert launch(code).last == "400.0 400.0 {(7.0, 7.0)}"


def test_pool_check_ignores_garbage():
    graph, outputs = captured(lambda: [torch.ones(1, device="cuda") for _ in range(2)])
    kept = outputs.pop()
    outputs.append(outputs)
    del outputs
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {kept.data_ptr()})
    assert not torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), set())


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 8)).cuda()


def train(model, batches=(32,) * 5, step_begins=lambda: None):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3), []
    torch.manual_seed(1)
    for batch in batches:
        step_begins()
        loss = model(torch.randn(batch, 4096, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_make_graphed_callables():
    model = network()
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(model), (torch.randn(32, 4096, device="cuda"),))
    assert train(graphed) == pytest.approx(train(model))


def test_reduce_overhead_trains_and_returns_its_memory():
    batches = (32, 32, 32, 64, 64, 64, 32, 64)
    expected = train(network(), batches)
    model = network()
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    assert train(compiled, batches, torch.compiler.cudagraph_mark_step_begin) == pytest.approx(expected, rel=1e-3)
    assert any(segment["segment_pool_id"] != (0, 0) for segment in torch.cuda.memory_snapshot())
    del model, compiled
    gc.collect()
    torch.cuda.empty_cache()
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    assert not [block for block in blocks if block["state"] == "active_pending_free"]
