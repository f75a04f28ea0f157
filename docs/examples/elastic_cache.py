"""Grows and shrinks a KV cache in place."""

import gpumem
import torch

cache = gpumem.elastic((100_000, 16, 8, 128), torch.bfloat16)  # addresses for 100,000 rows, and no memory yet
cache.back(0, 512)  # cache.tensor[0:512] has memory, and any stream may use it
cache.tensor[0:512].fill_(1)
cache.give_back(256, 512)  # cache.tensor[256:512] must not be touched any more
assert cache.tensor[0:256].eq(1).all()
