"""The Python half of `gpumem doctor`. The Go half checks the driver and the devices."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import ModuleType

from . import __version__, _build, _children, _imports, _library
from ._errors import Error

_SELF_TEST_SECONDS = 300


def _line(topic: str, finding: object) -> None:
    print(f"{topic:<18}{finding}", flush=True)


def _check(topic: str, find: Callable[[], object], needed: bool = True) -> bool:
    """Prints what `find` returns or why it failed, and reports whether gpumem can go on."""
    try:
        _line(topic, find())
    except Error as error:
        reason = _build.with_compiler_output(error).removeprefix("gpumem: ")
        _line(topic, f"FAILED: {reason}" if needed else "missing, but not needed while this backend is built")
        return not needed
    return True


def _python(*arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs this Python without the user's GPUMEM variables, so that it writes no report and spills nothing."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_children.SWITCH)} | variables
    command = [sys.executable, *arguments]
    try:
        return subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=_SELF_TEST_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise Error(f"gpumem: it did not finish in {_SELF_TEST_SECONDS} seconds") from None


def _switch() -> str:
    if _python("-c", "import sys; sys.exit('gpumem' not in sys.modules)", GPUMEM="1").returncode:
        return "has no effect, since gpumem.pth is not in this Python's site-packages; `gpumem run` works without it"
    return "puts this Python on gpumem"


def _release(torch: ModuleType) -> str:
    _build.check_release(torch)
    return f"{torch.__version__}, for CUDA {torch.version.cuda}"


def _compiler() -> str:
    result = subprocess.run([*_build.compiler(), "--version"], capture_output=True, errors="replace", check=False)
    return result.stdout.partition("\n")[0]


def _headers(torch: ModuleType) -> str:
    folder = _build.cuda_headers(Path(torch.__path__[0]), torch.version.cuda)[0]
    return f"{'.'.join(_build.headers_version(folder))}, in {folder}"


def _self_test() -> str:
    result = _python("-m", "gpumem", "-m", "gpumem._self_test")
    if result.returncode:
        raise Error(f"gpumem: it ended with status {result.returncode}\n{result.stderr.strip()}")
    return result.stdout.strip()


def _examine_torch(torch: ModuleType, has_gpu: bool) -> bool:
    if not _check("PyTorch", lambda: _release(torch)):
        return False
    must_build = not _build.find(torch)
    tools = [_check("  compiler", _compiler, must_build), _check("  CUDA headers", lambda: _headers(torch), must_build)]
    if not all(tools) or not _check("  backend", lambda: _build.backend(torch)._name):
        return False
    return _check("  self-test", _self_test if has_gpu else lambda: "skipped, since it needs a GPU")


def examine(arguments: list[str]) -> int:
    """Prints both halves' findings, and returns the exit status."""
    status = subprocess.run([_library.path("gpumem"), "doctor", *arguments], check=False).returncode
    simulated = any(argument.endswith("sim") for argument in arguments)
    _line("gpumem", f"{__version__}, in {Path(__file__).parent}")
    _line("Python", f"{platform.python_version()}, at {sys.executable}")
    _check("GPUMEM=1", _switch)
    _line("CuPy", ", ".join(f"{found.name} {found.version}" for found in _cupy_packages()) or "not installed")
    torch = _imports.torch_alone()
    if not torch:
        _line("PyTorch", "not installed")
    elif not _examine_torch(torch, has_gpu=status == 0 and not simulated):
        return 1
    return 1 if status else 0


def _cupy_packages() -> list[metadata.Distribution]:
    """CuPy has a package for each CUDA version, such as cupy-cuda12x."""
    return [metadata.distribution(name) for name in set(metadata.packages_distributions().get("cupy", []))]
