"""Installs the backend in PyTorch."""

import ctypes
import functools
import os
import re

import torch

from . import _build, _library, _torch_patches, _torch_settings
from ._errors import Error

OLDEST, NEWEST = (2, 10), (2, 14)

_SUPPORTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
_TOO_LATE = "gpumem: PyTorch has already started CUDA; call gpumem.install() earlier, or run `python -m gpumem SCRIPT`"


def _check() -> None:
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if release < OLDEST:
        raise Error(f"gpumem: PyTorch {torch.__version__} is not supported, only {_SUPPORTED}")
    if not torch.version.cuda:
        raise Error(f"gpumem: PyTorch {torch.__version__} was built without CUDA")
    if torch.cuda.is_initialized():
        raise Error(_TOO_LATE)
    if release > NEWEST:
        _torch_settings.say(f"trying PyTorch {torch.__version__}, which is untested; {_SUPPORTED} are supported")


@functools.cache
def install() -> None:
    """Builds the backend if need be, and puts it in place of PyTorch's allocator."""
    _check()
    _torch_settings.adapt_environment()
    library = _library.path()
    try:
        backend = ctypes.CDLL(str(_build.backend(torch)))
    except _build.CompileError as error:
        raise Error(
            f"gpumem: the backend does not compile against PyTorch {torch.__version__}, for the reason above. "
            f"It needs a C++20 compiler, which CXX chooses, and is known to compile against {_SUPPORTED}"
        ) from error
    backend.gpumem_torch_install.restype = ctypes.c_bool
    if not backend.gpumem_torch_install(os.fsencode(library)):
        raise Error(_TOO_LATE)
    _torch_patches.apply(backend)
