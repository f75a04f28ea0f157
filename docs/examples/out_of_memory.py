"""Runs out of memory on purpose. Start it with `gpumem run --report run.html python out_of_memory.py`, and open run.html."""

import gpumem
import torch


def load_weights() -> torch.Tensor:
    return torch.zeros(300 << 20, dtype=torch.uint8, device="cuda")


def predict() -> torch.Tensor:
    return torch.zeros(100 << 20, dtype=torch.uint8, device="cuda")


gpumem.set_limit(1 << 30)  # act as if the GPU had 1 GiB
weights, outputs = load_weights(), []
try:
    for _ in range(10):
        outputs.append(predict())  # the bug: every output stays on the GPU
except torch.OutOfMemoryError as error:
    print(error)
assert len(outputs) == 7
