"""Passes gpumem on to the Python processes that this one starts."""

import os
import sys
from collections.abc import MutableMapping

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_boot")

# The variable that asks for a report. It has the launcher's process id, a colon, and the page's path.
REPORT = "GPUMEM_REPORT"


def prepare(environment: MutableMapping[str, str]) -> None:
    """Makes Python run _boot/sitecustomize.py as it starts, if it is this installation of Python."""
    path = environment.get("PYTHONPATH")
    others = [entry for entry in path.split(os.pathsep) if entry != BOOT] if path else []
    environment["PYTHONPATH"] = os.pathsep.join([BOOT, *others])
    environment["GPUMEM_PYTHON"] = sys.prefix
    # NCCL would register the pages under a captured buffer, which others may later get.
    environment.setdefault("NCCL_GRAPH_REGISTER", "0")
