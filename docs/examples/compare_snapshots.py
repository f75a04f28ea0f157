"""Saves two snapshots, for `gpumem snapshot --diff before.json after.json`."""

import gpumem
import torch

torch.cuda.memory._record_memory_history(stacks="python")  # not needed under --report
weights = torch.zeros(16 << 20, dtype=torch.uint8, device="cuda")
gpumem.save_snapshot("before.json")
cache = torch.zeros(64 << 20, dtype=torch.uint8, device="cuda")
gpumem.save_snapshot("after.json")
print("Wrote before.json and after.json")
