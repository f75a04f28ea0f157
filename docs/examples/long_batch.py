"""Gets through a batch that is larger than the GPU's memory, by spilling a part of it to the host."""

import gpumem
import torch

gpumem.set_limit(256 << 20)  # act as if the GPU had 256 MiB
gpumem.set_spill(1 << 30)  # the same as --spill 1GiB

batch = torch.ones(320 << 20, dtype=torch.uint8, device="cuda")  # without spill, this raises torch.OutOfMemoryError
assert batch.cpu().all()
assert gpumem.memory()["spilled"] >= 64 << 20
del batch

batch = torch.ones(128 << 20, dtype=torch.uint8, device="cuda")  # this batch fits, so all of it is on the GPU
assert gpumem.memory()["spilled"] == 0
