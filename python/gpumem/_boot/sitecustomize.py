"""Installs gpumem in a child process, and then runs the sitecustomize that this one hides."""

import importlib.util
import os
import sys


def _start() -> None:
    boot = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != boot]
    if os.environ.get("GPUMEM_PYTHON") == sys.prefix:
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
