import ctypes
import gc
import subprocess

import pytest
import torch


@pytest.fixture(autouse=True)
def returns_all_memory():
    """Each test starts with an empty cache, and must be able to leave one."""
    assert torch.cuda.get_allocator_backend() == "gpumem"
    torch.cuda.init()

    def reserved():
        torch.compiler.reset()
        torch._C._cuda_clearCublasWorkspaces()
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before = reserved()
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert reserved() <= before + (32 << 20)  # PyTorch keeps a few small tensors, such as its generators' states


@pytest.fixture(scope="session")
def allocator_library(tmp_path_factory):
    """The path of a library whose functions take and give call cudaMalloc and cudaFree."""
    source = """
        #include <stddef.h>
        int cudaMalloc(void **, size_t), cudaFree(void *);
        size_t served;
        void *take(size_t size, int device, void *stream) { void *p = 0; cudaMalloc(&p, size); served += size; return p; }
        void give(void *p, size_t size, int device, void *stream) { cudaFree(p); served -= size; }
    """
    library = str(tmp_path_factory.mktemp("allocator") / "own.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    return library


@pytest.fixture(scope="session")
def own_allocator(allocator_library):
    """An allocator for a MemPool, and a counter of the bytes that it has given out."""
    allocator = torch.cuda.memory.CUDAPluggableAllocator(allocator_library, "take", "give")
    yield allocator.allocator(), ctypes.c_size_t.in_dll(ctypes.CDLL(allocator_library), "served")


@pytest.fixture
def limit():
    """Lets the cache grow by so many bytes."""
    return lambda size: torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])


@pytest.fixture
def launch(python, tmp_path):
    """Runs a script on gpumem, which must succeed, and returns the result with its last line as `last`."""

    def run(code, *before, **environment):
        (tmp_path / "script.py").write_text(code)
        result = python("-m", "gpumem", *before, "script.py", **environment)
        assert result.returncode == 0, result.stdout + result.stderr
        result.last = result.stdout.strip().splitlines()[-1]
        return result

    return run
