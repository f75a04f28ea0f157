"""Compiles the backend against the PyTorch that is in use, once for each."""

import ctypes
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

from . import _library, _torch_settings
from ._errors import Error

SOURCES = Path(__file__).parent / "native"

OLDEST, NEWEST = (2, 10), (2, 14)
_SUPPORTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
_AHEAD = ", or run `gpumem build` while making the environment or image"


class CompileError(Exception):
    """The compiler's command and what it printed."""


def with_compiler_output(error: Error) -> str:
    """Returns an error's message and any compiler output behind it, for a command that prints no traceback."""
    return f"{error.__cause__}\n{error}" if isinstance(error.__cause__, CompileError) else str(error)


def check_release(torch: ModuleType) -> None:
    """Refuses a PyTorch that the backend cannot serve."""
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if release < OLDEST:
        raise Error(f"gpumem: PyTorch {torch.__version__} is not supported, only {_SUPPORTED}")
    if not torch.version.cuda:
        raise Error(f"gpumem: PyTorch {torch.__version__} was built without CUDA")
    if release > NEWEST:
        _torch_settings.say(f"trying PyTorch {torch.__version__}, which is untested; {_SUPPORTED} are supported")


def headers_version(folder: Path) -> list[str]:
    """Returns the major and minor version of the CUDA runtime whose headers are in a folder, or nothing if none are."""
    header = folder / "cuda_runtime_api.h"
    found = header.exists() and re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", header.read_bytes())
    return [str(int(found[1]) // 1000), str(int(found[1]) % 1000 // 10)] if found else []


def cuda_headers(torch_folder: Path, cuda_version: str) -> list[Path]:
    """Returns the folders that have the headers of the CUDA version that PyTorch was built with.

    Failing those, another minor version's will do. Another major version's will not: a function such as
    cudaStreamGetCaptureInfo has other arguments there.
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
    wanted = cuda_version.split(".")[:2]
    matching = [folder for folder in folders if headers_version(folder)[:1] == wanted[:1]]
    matching.sort(key=lambda folder: headers_version(folder) != wanted)
    # NVIDIA packages the compiler's headers apart. They only define attributes, so any version's will do.
    compilers = [folder for folder in matching + folders if (folder / "crt/host_defines.h").exists()]
    if not matching or not compilers:
        raise Error(
            f"gpumem: the headers of CUDA {cuda_version}, which PyTorch uses, are not in this Python's packages; "
            f"set CUDA_HOME to that toolkit, or with conda install cuda-cudart-dev and cuda-crt-dev_linux-64{_AHEAD}"
        )
    return [matching[0], compilers[0]]


def _loaded(name: str) -> str:
    """Returns the path of a library that PyTorch has loaded. The backend must share it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        path = line.split(maxsplit=5)[-1]
        if Path(path).name.startswith(name):
            return path
    raise Error(f"gpumem: this PyTorch has not loaded {name}")


def compiler() -> list[str]:
    """Returns the command that starts the C++ compiler."""
    words = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(words[0]):
        raise Error(f"gpumem: its PyTorch backend needs a C++ compiler, and {words[0]} was not found; install g++ or set CXX{_AHEAD}")
    return words


def command(source: Path, torch: ModuleType) -> list[str]:
    """Returns the command, but for its output, that compiles a source file to a library that uses PyTorch's."""
    program = compiler()
    torch_folder = Path(torch.__path__[0])
    headers = [torch_folder / "include", *cuda_headers(torch_folder, torch.version.cuda), Path(sys.prefix) / "include"]
    return [
        *program,
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt", f"-I{_library.FOLDER}"),
        *(f"-isystem{folder}" for folder in headers),
        str(source),
        *(_loaded(name) for name in ("libc10.so", "libc10_cuda.so", "libcudart.so")),
        "-ldl",
    ]


def _name(torch: ModuleType) -> str:
    """Names a backend by all that went into it. No path goes in, so an environment can be copied elsewhere with its backend."""
    key = hashlib.sha256(f"{torch.__version__} {torch.version.git_version} {torch.version.cuda}".encode())
    linked = sorted(Path(torch.__path__[0]).glob("lib/libc10*.so"))  # two builds of one version may differ in their C++ ABI
    for source in [*sorted(SOURCES.iterdir()), _library.path("gpumem.h"), *linked]:
        key.update(source.read_bytes())
    return f"backend-{key.hexdigest()[:16]}.so"


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gpumem")


def find(torch: ModuleType) -> Path | None:
    """Returns the backend that `gpumem build` put in the package, or else the backend in the user's cache, if either exists."""
    name = _name(torch)
    return next((folder / name for folder in (_library.FOLDER, _cache()) if os.path.exists(folder / name)), None)


def backend(torch: ModuleType) -> ctypes.CDLL:
    """Loads the backend, and first compiles it into the user's cache if none is found."""
    if library := find(torch):
        return _load(library)
    arguments, library = command(SOURCES / "backend.cpp", torch), _cache() / _name(torch)
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.with_name("backend.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a job's workers all start at once
            if not library.exists():
                _compile(arguments, library, torch)
    except OSError as error:
        raise Error(f"gpumem: cannot build in {library.parent}: {error}; set XDG_CACHE_HOME to a writable folder{_AHEAD}") from error
    return _load(library)


def build_into_package(torch: ModuleType) -> Path:
    """Compiles the backend to where every user of this installation finds it, and checks that it loads."""
    library = _library.FOLDER / _name(torch)
    if not library.exists():
        if not os.access(library.parent, os.W_OK):
            raise Error(
                f"gpumem: cannot write to {library.parent}; build as the user who installed gpumem, "
                "or run `gpumem doctor`, which builds into your own cache"
            )
        _compile(command(SOURCES / "backend.cpp", torch), library, torch)
    _load(library)
    return library


def _load(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise Error(
            f"gpumem: the backend does not load: {error}. Delete {library}, "
            "and build it again on this system, with a compiler (CXX) no newer than its C++ library"
        ) from error


def _compile(arguments: list[str], library: Path, torch: ModuleType) -> None:
    print("gpumem: compiling the backend for this PyTorch, once", file=sys.stderr)
    partial = library.with_suffix(f".{os.getpid()}")
    result = subprocess.run([*arguments, "-o", partial], capture_output=True, errors="replace", check=False)
    if result.returncode:
        raise Error(
            f"gpumem: the backend does not compile against PyTorch {torch.__version__}, for the reason above. "
            f"It needs a C++20 compiler, which CXX chooses, and is known to compile against {_SUPPORTED}"
        ) from CompileError(f"{shlex.join(arguments)}\n{result.stderr[:4000]}")
    partial.replace(library)
