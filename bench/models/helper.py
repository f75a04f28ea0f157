"""Compiles and loads helper.cpp."""

import ctypes
import fcntl
import functools
import subprocess
import sys
from pathlib import Path

import torch
from gpumem import _build

FOLDER = Path(sys.argv[1])  # for temporary files; all the workers of a run get the same one


@functools.cache
def load() -> ctypes.CDLL:
    """Returns the library, which only the first worker to get here compiles."""
    library = FOLDER / "helper.so"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            subprocess.run([*_build.command(Path(__file__).with_suffix(".cpp"), torch), "-o", library], stdout=sys.stderr, check=True)
    helper = ctypes.CDLL(str(library))
    helper.current_allocator.restype = ctypes.c_void_p
    helper.use_allocator.argtypes, helper.use_allocator.restype = [ctypes.c_void_p], None
    helper.pair_seconds.restype = ctypes.c_double
    return helper
