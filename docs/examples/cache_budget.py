"""Gives a KV cache all the memory that the rest of the program does not need."""

import gpumem
import torch

gpumem.set_limit(1 << 30)  # act as if the GPU had 1 GiB
model = torch.nn.Linear(1024, 1024, device="cuda")


def step(length: int) -> None:
    model(torch.randn(length, 1024, device="cuda"))


cache = gpumem.elastic((100_000, 16, 8, 128), torch.bfloat16)
bytes_per_row = 16 * 8 * 128 * 2
with gpumem.budget() as budget:
    step(8192)  # the warm-up: capture any graphs, and run the largest step that will come
cache.back(0, budget.bytes // bytes_per_row)

step(8192)  # the largest step still fits
print(f"The cache has {budget.bytes >> 20} MiB")
