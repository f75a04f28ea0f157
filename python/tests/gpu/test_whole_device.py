"""These fill the GPU or measure its free memory, so nothing else may use it meanwhile."""

import gc
import random
from pathlib import Path

import gpumem
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

MIB, GIB = 1 << 20, 1 << 30

pytestmark = pytest.mark.skipif(torch.cuda.mem_get_info()[1] < 70 * GIB, reason="it needs a GPU of 80 GB")


def free():
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def llama():
    config = transformers.LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=6, num_attention_heads=16)
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config).bfloat16()


def test_a_sleeping_job_holds_little_of_the_device():
    def job():
        model = llama()
        optimizer = torch.optim.AdamW(model.parameters())
        for length in (512, 2000, 900):
            text = torch.randint(32000, (4, length), device="cuda")
            model(text, labels=text).loss.backward()
            optimizer.step()
        return model, optimizer

    job()  # which loads the kernels, whose memory is not gpumem's
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    gpumem.trim()
    before, held = free(), job()
    slept = gpumem.sleep()
    taken = before - free()
    gpumem.wake()
    print(f"asleep, {taken // MIB} MiB of the device is taken; {slept}")
    assert held and taken <= 64 * MIB and not slept.stayed


def test_an_elastic_cache_under_attention_and_a_graph_costs_what_is_backed():
    blocks, heads, tokens, width = 60 * 1024, 8, 512, 128  # 1 MiB a block
    query = torch.randn(100, heads, 1, width, device="cuda", dtype=torch.bfloat16)
    cache = gpumem.elastic((blocks, heads, tokens, width), torch.bfloat16)

    def attend(start):
        keys = cache.tensor[start : start + 100]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN's kernel gives other bits from call to call, on any allocator
            return torch.nn.functional.scaled_dot_product_attention(query, keys, keys)

    cache.back(0, 100)
    cache.tensor[:100].normal_()
    want, graph = attend(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = attend(0)
    graph.replay()
    cache.tensor[1].copy_(cache.tensor[1].clone())
    gpumem.trim()
    before = free() + 100 * MIB
    for rows in (5001, blocks, 20_001):
        cache.back(0, rows)
        cache.give_back(rows, blocks)
        cache.tensor[rows - 100 : rows] = cache.tensor[:100]
        graph.replay()
        assert torch.equal(attend(rows - 100), want) and torch.equal(output, want)
        gpumem.trim()
        print(f"{rows} MiB backed cost {(before - free()) / (rows * MIB):.4f}x")
        assert before - free() <= 1.01 * rows * MIB


@torch.no_grad()
def test_a_cache_of_the_budgets_size_leaves_room_for_varied_prompts():
    model, lengths = llama().eval(), random.Random(0)

    def serve(batch, length):
        prompt = torch.randint(32000, (batch, length), device="cuda")
        model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=3, max_new_tokens=3, pad_token_id=0)

    with gpumem.budget() as budget:
        serve(16, 2000)
    cache = gpumem.elastic((budget.bytes // MIB, MIB), torch.uint8)
    cache.back(0, budget.bytes // MIB)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(40):
        serve(lengths.randint(1, 16), lengths.randint(1, 2000))
    serve(16, 2000)
    unused = free() + torch.cuda.memory_reserved() - budget.bytes - torch.cuda.max_memory_allocated()
    total = torch.cuda.mem_get_info()[1]
    print(f"a budget of {budget.bytes // MIB} MiB leaves {unused // MIB} MiB unused, or {unused / total:.2%}")
    assert unused < total / 100
    del cache
    with gpumem.budget():  # which sets nothing aside any more
        pass


def test_headroom_is_left_free():
    torch.empty(free() - GIB, dtype=torch.uint8, device="cuda")
    gpumem.set_headroom(4 * GIB)
    try:
        assert free() >= 4 * GIB
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(free() + torch.cuda.memory_reserved() - 2 * GIB, dtype=torch.uint8, device="cuda")
    finally:
        gpumem.set_headroom(0)


def test_trainer_and_generator_take_turns(python):
    result = python("-m", "gpumem", Path(__file__).parents[3] / "examples/take_turns.py")
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("as the trainer does") == 3 and f"Generated {list(range(9))}" in result.stdout
    released = [int(line.split()[4].replace(",", "")) for line in result.stdout.splitlines() if "gave up" in line]
    assert min(released) * MIB > torch.cuda.mem_get_info()[1] / 2
