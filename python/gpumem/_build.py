"""Compiles the backend against the PyTorch that is in use, once for each."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

from . import _library
from ._errors import Error

SOURCES = Path(__file__).parent / "native"


class CompileError(Exception):
    """The compiler's command and what it printed."""


def _cuda_major(folder: Path) -> int | None:
    """Returns the major version of the CUDA runtime whose headers are in a folder, if any are."""
    header = folder / "cuda_runtime_api.h"
    found = header.exists() and re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", header.read_bytes())
    return int(found[1]) // 1000 if found else None


def _cuda_headers(torch_folder: Path, cuda_version: str) -> list[Path]:
    """Returns the folders that have the headers of PyTorch's CUDA, preferring those that came with PyTorch.

    Another major version would not do: a function such as cudaStreamGetCaptureInfo has other arguments there.
    """
    packages = torch_folder.parent
    toolkits = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    toolkits += [Path(nvcc).resolve().parent.parent for nvcc in [shutil.which("nvcc")] if nvcc]
    folders = [
        *sorted(packages.glob("nvidia/*/include")),
        *Path(sys.prefix).glob("targets/*/include"),
        *(toolkit / "include" for toolkit in toolkits),
        packages / "triton/backends/nvidia/include",
    ]
    major = int(cuda_version.partition(".")[0])
    matching = [folder for folder in folders if _cuda_major(folder) == major]
    # NVIDIA packages the compiler's headers apart. They only define attributes, so any version's will do.
    compilers = [folder for folder in matching + folders if (folder / "crt/host_defines.h").exists()]
    if not matching or not compilers:
        raise Error(
            f"gpumem: the headers of CUDA {major}, which PyTorch uses, are not in this Python's packages; set CUDA_HOME to a toolkit"
        )
    return [matching[0], compilers[0]]


def _loaded(name: str) -> str:
    """Returns the path of a library that PyTorch has loaded. The backend must share it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        path = line.split(maxsplit=5)[-1]
        if Path(path).name.startswith(name):
            return path
    raise Error(f"gpumem: this PyTorch has not loaded {name}")


def command(source: Path, torch: ModuleType) -> list[str]:
    """Returns the command, but for its output, that compiles a source file to a library that uses PyTorch's."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise Error(f"gpumem: its PyTorch backend needs a C++ compiler, and {compiler[0]} was not found; install g++ or set CXX")
    torch_folder = Path(torch.__path__[0])
    headers = [torch_folder / "include", *_cuda_headers(torch_folder, torch.version.cuda), Path(sys.prefix) / "include"]
    return [
        *compiler,
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt", f"-I{_library.FOLDER}"),
        *(f"-isystem{folder}" for folder in headers),
        str(source),
        *(_loaded(name) for name in ("libc10.so", "libc10_cuda.so", "libcudart.so")),
        "-ldl",
    ]


def backend(torch: ModuleType) -> Path:
    """Returns the backend's library in the user's cache, compiling it if it is not there."""
    key = hashlib.sha256(f"{torch.__file__} {torch.__version__} {torch.version.git_version} {torch.version.cuda}".encode())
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
                    _compile(command(SOURCES / "backend.cpp", torch), library)
        except OSError as error:
            raise Error(f"gpumem: cannot build in {cache}, which XDG_CACHE_HOME moves: {error}") from error
    return library


def _compile(arguments: list[str], library: Path) -> None:
    print("gpumem: compiling the backend for this PyTorch, once", file=sys.stderr)
    partial = library.with_suffix(f".{os.getpid()}")
    result = subprocess.run([*arguments, "-o", partial], capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError(f"{shlex.join(arguments)}\n{result.stderr[:4000]}")
    partial.replace(library)
