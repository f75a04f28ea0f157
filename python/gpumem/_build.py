"""Compiles the backend against the PyTorch that is in use, once for each."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from . import _library
from ._errors import Error

SOURCES = Path(__file__).parent / "native"


def _cuda_headers(torch_folder: Path) -> list[Path]:
    """Returns the folders that have CUDA's headers, with those that came with PyTorch first."""
    packages = torch_folder.parent
    toolkits = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    toolkits += [Path(nvcc).resolve().parent.parent for nvcc in [shutil.which("nvcc")] if nvcc]
    folders = [
        *sorted(packages.glob("nvidia/*/include")),
        *Path(sys.prefix).glob("targets/*/include"),
        *(toolkit / "include" for toolkit in toolkits),
        packages / "triton/backends/nvidia/include",
    ]
    found = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):  # NVIDIA packages these apart
        having = [folder for folder in folders if (folder / header).exists()]
        if not having:
            raise Error(f"gpumem: CUDA's header {header} is not in this Python's packages; set CUDA_HOME to a toolkit")
        found.append(having[0])
    return found


def _loaded(name: str) -> str:
    """Returns the path of a library that PyTorch has loaded. The backend must share it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        path = line.split(maxsplit=5)[-1]
        if Path(path).name.startswith(name):
            return path
    raise Error(f"gpumem: this PyTorch has not loaded {name}")


def command(source: Path, torch_folder: Path) -> list[str]:
    """Returns the command, but for its output, that compiles a source file to a library that uses PyTorch's."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise Error(f"gpumem: its PyTorch backend needs a C++ compiler, and {compiler[0]} was not found; install g++ or set CXX")
    headers = [torch_folder / "include", Path(sys.prefix) / "include", *_cuda_headers(torch_folder)]
    return [
        *compiler,
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{_library.FOLDER}"),
        *(f"-isystem{folder}" for folder in headers),
        str(source),
        *(_loaded(name) for name in ("libc10.so", "libc10_cuda.so", "libcudart.so")),
        "-ldl",
    ]


def backend(torch_folder: Path, torch_version: str) -> Path:
    """Returns the backend's library in the user's cache, compiling it if it is not there."""
    key = hashlib.sha256(f"{torch_folder} {torch_version}".encode())
    for source in [*sorted(SOURCES.iterdir()), _library.FOLDER / "gpumem.h"]:
        key.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpumem"
    library = cache / f"backend-{key.hexdigest()[:16]}.so"
    if not library.exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with (cache / "backend.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # a job's workers all start at once
                if not library.exists():
                    _compile(command(SOURCES / "backend.cpp", torch_folder), library)
        except OSError as error:
            raise Error(f"gpumem: cannot build in {cache}, which XDG_CACHE_HOME moves: {error}") from error
    return library


def _compile(arguments: list[str], library: Path) -> None:
    print("gpumem: compiling the backend for this PyTorch, once", file=sys.stderr)
    partial = library.with_suffix(f".{os.getpid()}")
    result = subprocess.run([*arguments, "-o", partial], capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(f"gpumem: the backend did not compile:\n{shlex.join(arguments)}\n{result.stderr[:4000]}")
    partial.replace(library)
