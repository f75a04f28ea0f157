"""Chooses gpumem from inside the script, so that plain `python install_from_script.py` starts it."""

import gpumem
import torch

gpumem.install()  # before the first use of CUDA

x = torch.ones(1024, device="cuda")
assert torch.cuda.get_allocator_backend() == "gpumem"
