"""Keeps torch_memory_saver's pause from silently freeing nothing."""

import importlib
from typing import Any

from ._errors import Error


def install() -> None:
    """By default that library watches cudaMalloc, which gpumem never calls."""
    saver = importlib.import_module("torch_memory_saver").TorchMemorySaver
    pause = saver.pause

    def pause_or_refuse(self: Any, *args: Any, **kwargs: Any) -> None:  # noqa: ANN401
        started = getattr(self, "_impl", None)
        mode = started._hook_mode if started else getattr(self, "_impl_ctor_kwargs", {}).get("hook_mode")
        if mode != "torch":
            raise Error(
                "gpumem: torch_memory_saver's pause would free nothing, since gpumem does not call cudaMalloc. "
                'Call gpumem.sleep instead, or set torch_memory_saver.hook_mode = "torch" before its first use'
            )
        pause(self, *args, **kwargs)

    saver.pause = pause_or_refuse
