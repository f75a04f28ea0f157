"""Installs gpumem in a library once that has been imported.

Importing PyTorch on a script's behalf would be too early: scripts set CUDA_VISIBLE_DEVICES and the like first.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import _children
from ._errors import Error

_installed: dict[str, ModuleType] = {}


def _install(adapter: str) -> None:
    if _children.LAUNCHER not in os.environ:  # a launcher has checked them already
        _children.check_options({})
    module = importlib.import_module(adapter, __package__)
    module.install()
    _installed[adapter] = module


def libraries() -> list[ModuleType]:
    """Returns those of `_torch` and `_cupy` that are installed. Each has `current_device`, `route_to`, `prepare_sleep` and `wrap`."""
    found = [_installed[adapter] for adapter in ("._torch", "._cupy") if adapter in _installed]
    if not found:
        raise Error("gpumem: neither PyTorch nor CuPy runs on gpumem; import one first, and call gpumem.install() or use `gpumem run`")
    return found


def recording_torch() -> ModuleType | None:
    """Returns `_torch` if PyTorch runs on gpumem and is recording its stacks."""
    torch = _installed.get("._torch")
    return torch if torch and torch.is_recording() else None


def device_or_current(device: int | None) -> int:
    """Returns a device's index, or for None the current one's."""
    current: Callable[[], int] = libraries()[0].current_device
    return current() if device is None else device


class _Watcher:
    """A finder that lets the others find the module, and extends its loader."""

    def __init__(self) -> None:
        self.adapters: dict[str, str] = {}
        self.searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.adapters or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve many modules
                    _install(self.adapters[name])

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


def after_import(name: str, adapter: str) -> None:
    """Calls `install` in one of our modules: now if the named module is imported, and otherwise at the end of its import."""
    if name in sys.modules:
        _install(adapter)
        return
    _watcher.adapters[name] = adapter
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def torch_alone() -> ModuleType | None:
    """Imports PyTorch, if it is installed, without putting it on gpumem even under GPUMEM=1."""
    _watcher.adapters.pop("torch", None)
    try:
        return importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    except (ImportError, OSError) as error:
        raise Error(f"gpumem: PyTorch is installed, but importing it fails: {error}") from error
