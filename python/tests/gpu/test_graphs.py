import copy
import gc

import pytest
import torch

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


def test_failed_capture_is_cleaned_up(python):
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
    result = python("-m", "gpumem", "-c", code)
    assert result.stdout == "True 4.0\n", result.stderr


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
