"""The environment variables by which gpumem and its options reach other Python processes."""

import os
import sys

from ._errors import Error

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_boot")

SWITCH = "GPUMEM"  # gpumem.pth and _boot/sitecustomize.py read it too
REPORT = "GPUMEM_REPORT"
SPILL = "GPUMEM_SPILL"
LAUNCHER = "GPUMEM_LAUNCHER"  # the id of the one process whose report gets exactly the name in REPORT


def prepare() -> None:
    """Makes the Python processes that this process starts run _boot/sitecustomize.py, which installs gpumem."""
    path = os.environ.get("PYTHONPATH")
    others = [entry for entry in path.split(os.pathsep) if entry != BOOT] if path else []
    os.environ["PYTHONPATH"] = os.pathsep.join([BOOT, *others])
    os.environ["GPUMEM_PYTHON"] = sys.prefix
    if os.environ.get(SWITCH) == "0":  # the caller has asked for gpumem by name
        del os.environ[SWITCH]
    if os.environ.get(REPORT):  # the script may change its working directory
        os.environ[REPORT] = os.path.abspath(os.environ[REPORT])
    # NCCL would register the pages under a captured buffer, and other buffers may later get those pages.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def check_options(given: dict[str, str]) -> None:
    """Refuses a bad report name or spill size before a long run. `given` has the option that set each variable, if one did.

    An option whose value was forgotten takes the script's name instead, so a report's name must end in .html.
    """
    name, source = os.environ.get(REPORT, ""), given.get(REPORT, REPORT)
    if name or REPORT in given:
        path = os.path.abspath(name)
        if not name.lower().endswith((".html", ".htm")):
            raise Error(f"gpumem: {source} needs the name of the page to write, such as run.html, and got {name!r}")
        if os.path.isdir(path) or not os.access(os.path.join(os.path.dirname(path), "."), os.W_OK | os.X_OK):
            raise Error(f"gpumem: {source} cannot write {path}: it must be a file in a folder that exists and is writable")
    size = os.environ.get(SPILL, "")
    if (size or SPILL in given) and not size[:1].isdigit():  # the library parses the rest when CUDA starts
        raise Error(f"gpumem: {given.get(SPILL, SPILL)} needs a size, such as 16GiB, and got {size!r}")
