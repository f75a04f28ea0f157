import gc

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
