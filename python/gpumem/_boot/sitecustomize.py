"""Installs gpumem in a child process, and then runs the sitecustomize that this one hides."""

import importlib.util
import os
import sys


def _wanted() -> bool:
    """`python -m gpumem` covers its own installation of Python. `gpumem run` sets GPUMEM=1, and covers any that is new enough."""
    switch, is_new_enough = os.environ.get("GPUMEM"), sys.hexversion >= 0x030A0000
    return (switch == "1" and is_new_enough) or (switch != "0" and os.environ.get("GPUMEM_PYTHON") == sys.prefix)


def _start() -> None:
    boot = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != boot]
    if _wanted() and "gpumem" not in sys.modules:  # gpumem.pth may have come first
        # The parent may have found the package in a folder that is not on our path.
        spec = importlib.util.spec_from_file_location("gpumem", os.path.join(os.path.dirname(boot), "__init__.py"))
        assert spec and spec.loader
        package = sys.modules["gpumem"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        package.install()
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


_start()
