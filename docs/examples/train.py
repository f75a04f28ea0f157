"""Trains a small model, with no call of gpumem. Start it with `gpumem run python train.py`."""

import torch

model = torch.nn.Linear(1024, 1024, device="cuda")
optimizer = torch.optim.AdamW(model.parameters())
for length in (512, 4096, 1024):
    model(torch.randn(length, 1024, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

assert torch.cuda.get_allocator_backend() == "gpumem"
print(f"Peak: {torch.cuda.max_memory_allocated() >> 20} MiB in tensors, {torch.cuda.max_memory_reserved() >> 20} MiB reserved")
