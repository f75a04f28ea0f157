"""Settings are read once, so each test has a process."""


def test_application_that_chooses_cuda_malloc_async(launch):
    code = """
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
import torch

graph, pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool()
with torch.cuda.use_mem_pool(pool):
    x = torch.ones(9).pin_memory().cuda()
with torch.cuda.graph(graph):
    total = x.sum()
graph.replay()
torch.cuda.set_per_process_memory_fraction(0.5)
torch.cuda.memory._record_memory_history()
print(torch.cuda.get_allocator_backend(), total.item(), len(torch.cuda.memory_snapshot()) > 0)
"""
    result = launch(code)
    assert result.last == "gpumem 9.0 True"
    assert result.stderr.count("gpumem: running in place of backend:cudaMallocAsync\n") == 1


def test_settings_made_after_the_import_are_named(launch):
    code = """
import os, torch
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:native,expandable_segments:True"
x = torch.ones(3, device="cuda")
torch._C._accelerator_setAllocatorSettings("max_split_size_mb:64")
print(x.sum().item())
"""
    result = launch(code)
    assert result.last == "3.0"
    assert all(words in result.stderr for words in ("in place of backend:native", ": expandable_segments", ": max_split_size_mb"))


def test_fraction_in_the_environment_makes_no_context(launch):
    code = """
import torch
torch.cuda.init()
torch.cuda.empty_cache()
torch.cuda.memory_stats()
contexts = any(torch._C._cuda_hasPrimaryContext(device) for device in range(torch.cuda.device_count()))
try:
    torch.empty(torch.cuda.mem_get_info()[1] // 50, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print(contexts)
"""
    assert launch(code, PYTORCH_CUDA_ALLOC_CONF="per_process_memory_fraction:0.01").last == "False"


def test_caching_is_turned_off_by_the_environment(launch):
    code = "import torch; print(torch.ones(5, device='cuda').sum().item(), torch.cuda.memory_reserved())"
    assert launch(code, PYTORCH_NO_CUDA_MEMORY_CACHING="1").last == "5.0 0"


def test_script_may_choose_another_allocator(launch, allocator_library):
    code = f"""
import torch
torch.cuda.memory.change_current_allocator(torch.cuda.memory.CUDAPluggableAllocator("{allocator_library}", "take", "give"))
x = torch.ones(5, device="cuda")
torch.cuda.synchronize()
print(torch.cuda.get_allocator_backend(), x.sum().item())
"""
    result = launch(code)
    assert result.last == "pluggable 5.0"
    assert "does not run on gpumem" in result.stderr
