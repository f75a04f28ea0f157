"""Keeps a model's weights and its KV cache in two pools, which sleep and wake separately."""

import gpumem
import torch

with gpumem.Pool("weights", read_only=True) as weights:
    model = torch.nn.Linear(1024, 1024, device="cuda")
with gpumem.Pool("kv", limit=1 << 30) as kv:
    cache = torch.zeros(64, 1024, 1024, device="cuda")

gpumem.sleep(discard=[kv])  # everything sleeps, but the cache's contents are not saved
gpumem.wake(leave=[kv])  # everything but the cache comes back
update = torch.nn.Linear(1024, 1024).state_dict()
model.load_state_dict(update)
kv.wake()
cache.zero_()  # the cache has memory again, with undefined contents

weights.sleep()  # only this pool sleeps
weights.wake()
assert torch.equal(model.weight.cpu(), update["weight"])
