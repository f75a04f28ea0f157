"""Moves a model off the GPU, and brings it back."""

import gpumem
import torch

model = torch.nn.Linear(4096, 4096, device="cuda")
x = torch.randn(8, 4096, device="cuda")
before = model(x).cpu()

slept = gpumem.sleep()  # from here until wake, touch no GPU tensor
print(f"{slept.released >> 20} MiB is free for another process")
gpumem.wake()

assert torch.equal(model(x).cpu(), before)
