"""Finds the largest batch that fits on the GPU, in a program that allows spill."""

import gpumem
import torch


def fits(batch_size: int) -> bool:
    try:
        torch.empty(batch_size, 1 << 20, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return False
    return True


gpumem.set_limit(200 << 20)  # act as if the GPU had 200 MiB
gpumem.set_spill(1 << 30)

with gpumem.no_spill():
    batch_size = max(size for size in (64, 128, 256, 512) if fits(size))

assert batch_size == 128
assert fits(512)  # outside the block, a larger batch spills
