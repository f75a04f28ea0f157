"""Saves snapshots and reports with Python's stacks."""

import os
import subprocess
import tempfile
from pathlib import Path

from . import _imports, _library
from ._errors import Error


def save(path: str | os.PathLike[str], *options: str) -> None:
    """Saves gpumem's snapshot through `gpumem add-stacks`, which takes the options, since only PyTorch can name the stacks."""
    with tempfile.TemporaryDirectory(prefix="gpumem-") as folder:
        own, theirs = Path(folder, "snapshot.json"), Path(folder, "stacks.pickle")
        _library.load().call("snapshot_save", os.fsencode(own), _library.FORMAT_JSON)
        if torch := _imports.recording_torch():
            torch.dump_snapshot(theirs)
            options += (f"--stacks={theirs}",)
        command: list[str | Path] = [_library.path("gpumem"), "add-stacks", *options, own, os.path.abspath(path)]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)
    if result.returncode:
        raise Error(result.stderr.strip() or f"gpumem: its command ended with status {result.returncode}")
