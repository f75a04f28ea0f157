"""What the two launchers, `gpumem run` and `python -m gpumem`, have in common."""

import os
import signal
import sys
from typing import NoReturn

from . import _children
from ._errors import Error

OPTIONS = """
  --report PAGE.html  Record Python's stacks, and write a page that explains the out-of-memory error
                      that ends the script, or else its peak. Each rank and child gets a page beside it.
  --spill SIZE        Let tensors that do not fit use so much of the host's memory, such as 16GiB, for each GPU.
                      A step that needs it is slow, but does not fail.

The variables GPUMEM_REPORT and GPUMEM_SPILL do the same. An option replaces its variable."""

_VARIABLES = {"--report": _children.REPORT, "--spill": _children.SPILL}


def take_options(arguments: list[str]) -> list[str]:
    """Moves the leading options into the environment, where every process finds them, and returns the other arguments."""
    arguments, given = list(arguments), {}
    while arguments and arguments[0].partition("=")[0] in _VARIABLES:
        option, joined, value = arguments.pop(0).partition("=")
        os.environ[_VARIABLES[option]] = value if joined or not arguments else arguments.pop(0)
        given[_VARIABLES[option]] = option
    try:
        _children.check_options(given)
    except Error as error:
        sys.exit(str(error))
    os.environ[_children.LAUNCHER] = str(os.getpid())
    return arguments


def become(program: str, arguments: list[str]) -> NoReturn:
    """Replaces this process, so that the program's signals and exit status are its own."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(program, arguments)
