"""Writes the page of `--report` and GPUMEM_REPORT, in each process that uses a GPU.

Python frees tensors as an error unwinds, and a failed rank is often killed before it can exit. So the page is written
at each out-of-memory error, before anyone knows whether the script will survive it. If it does, the exit writes the page again.
"""

import functools
import os
import sys
import threading
import time
from multiprocessing.util import Finalize
from pathlib import Path

from . import _children, _imports, _library, _snapshot

# The latest allocations and frees that a page covers. A training step of a large model has some tens of thousands.
EVENTS = 250_000

# Some scripts catch thousands of errors. Writing their pages may take 30 seconds in all, plus a tenth of the run's time.
_FREE_SECONDS, _SHARE_OF_TIME = 30.0, 0.1

# The variables in which torchrun, Open MPI and Slurm give a process's rank, and the number of ranks.
_RANKS = {"RANK": "WORLD_SIZE", "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE", "SLURM_PROCID": "SLURM_NTASKS"}


def wanted() -> bool:
    return bool(os.environ.get(_children.REPORT))


def _own_path() -> Path:
    """Adds the rank and the process id to the user's name, so that no two processes share a page. The launched process adds no id."""
    name, is_launched = os.environ[_children.REPORT], os.environ.get(_children.LAUNCHER) == str(os.getpid())
    ranks = [os.environ[rank] for rank, count in _RANKS.items() if os.environ.get(rank, "").isdigit() and os.environ.get(count, "1") != "1"]
    parts = (f".rank{ranks[0]}" if ranks else "") + ("" if is_launched else f".pid{os.getpid()}")
    return Path(name).with_suffix(parts + Path(name).suffix)


def _counts() -> tuple[int, int]:
    """Returns how many requests have succeeded, and how many have failed, on all devices."""
    stats, device, served, failed = _library.Stats(), 0, 0, 0
    while _library.load().functions["stats"](device, stats) == 0:
        device, served, failed = device + 1, served + stats.all.buffers.added, failed + stats.failures
    return served, failed


def _dying_of_memory() -> bool:
    """Reports whether the exception that ends this process, or one that led to it, is PyTorch's or CuPy's for lack of memory."""
    error, seen = sys.exc_info()[1] or getattr(sys, "last_value", None), set()
    while error is not None and id(error) not in seen:
        if type(error).__name__ == "OutOfMemoryError":
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


class Page:
    """This process's page."""

    def __init__(self) -> None:
        self.path, self.lock = _own_path(), threading.RLock()
        self.began, self.spent = time.monotonic(), 0.0
        self.counts_at_failure: tuple[int, int] | None = None  # None unless the file is of a failure
        Finalize(None, self._exit, exitpriority=0)  # unlike atexit, this also runs in the children that multiprocessing forks

    def failed(self, *_: object) -> None:
        """Writes the page of a request that is about to raise its error."""
        with self.lock:
            now, counts = time.monotonic(), _counts()
            if self.spent <= _FREE_SECONDS + _SHARE_OF_TIME * (now - self.began) and self._write("at the out-of-memory error"):
                self.counts_at_failure = counts
            self.spent += time.monotonic() - now

    def _exit(self) -> None:
        with self.lock:
            served, failed = _counts()
            before = self.counts_at_failure
            # A script that caught the error, and asked for nothing more, was ended by it too.
            ended_by_failure = before and before[1] == failed and (before[0] == served or _dying_of_memory())
            if ended_by_failure or ((served or failed) and self._write("at exit")):
                print(f"gpumem: the report is in {self.path}", file=sys.stderr)

    def _write(self, moment: str) -> bool:
        """Raises no error, which would replace the script's own."""
        try:
            _snapshot.save(self.path, "--html", f"--source={sys.argv[0]}, {moment}")  # pages get shared, and arguments may be secret
        except Exception as error:
            print(f"gpumem: could not write {self.path}: {error}", file=sys.stderr)
            return False
        return True


@functools.cache
def page() -> Page:
    """Starts the history, once PyTorch or CuPy starts to use a GPU. Until then a forked child can still use gpumem."""
    if not _imports.recording_torch():
        _library.load().call("set_history", EVENTS)
    return Page()
