"""Adapts the settings that a script has made for PyTorch's own allocator, and tells the user which are changed or ignored."""

import os
import re
import sys

_CONFIGURATIONS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

# Each makes NCCL keep its own mapping of pages that gpumem may later give to other tensors.
_NCCL_REGISTRATIONS = ("NCCL_GRAPH_REGISTER", "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK")


def say(message: str) -> None:
    """Prints a message to stderr, unless this process or one of its ancestors has already printed it."""
    said = os.environ.get("GPUMEM_SAID", "").splitlines()
    if message not in said:
        os.environ["GPUMEM_SAID"] = "\n".join([*said, message])
        print(f"gpumem: {message}", file=sys.stderr)


def adapt(configuration: str) -> str:
    """Returns a value of PYTORCH_ALLOC_CONF without its `backend` key, and reports the keys that gpumem ignores.

    PyTorch would compare that key with the name of the allocator in use, which is gpumem.
    """
    kept, tuning = [], []
    for setting in re.findall(r"(?:\[.*?\]|[^,])+", "".join(configuration.split())):  # a value may be a list in brackets
        key = setting.partition(":")[0]
        if key == "backend":
            say(f"running in place of {setting}")
            continue
        kept.append(setting)
        if not key.startswith("pinned_") and key != "per_process_memory_fraction":
            tuning.append(key)
    if tuning:
        say(f"ignoring the tuning of PyTorch's own allocator: {', '.join(tuning)}")
    return ",".join(kept)


def adapt_environment() -> None:
    """Adapts the variables that PyTorch and NCCL have yet to read."""
    for name in _CONFIGURATIONS:
        if name in os.environ:
            os.environ[name] = adapt(os.environ[name])
    for name in _NCCL_REGISTRATIONS:
        if os.environ.get(name, "0").lower() not in ("0", "n", "no", "f", "false"):
            os.environ[name] = "0"
            say(f"turning off {name}, since NCCL cannot register memory whose pages move")
