"""Runs a function once a module has been imported.

Importing PyTorch on a script's behalf would be too early: scripts set CUDA_VISIBLE_DEVICES and the like first.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Watcher:
    """A finder that lets the others find the module, and extends its loader."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[], None]] = {}
        self.searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.actions or name in self.searching:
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
                    self.actions[name]()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


def after_import(name: str, action: Callable[[], None]) -> None:
    """Calls action now if the module is imported, and otherwise at the end of its import."""
    if name in sys.modules:
        action()
        return
    _watcher.actions[name] = action
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
