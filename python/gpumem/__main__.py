"""Usage: python -m gpumem [--report PAGE.html] [--spill SIZE] [Python's options] SCRIPT | -m MODULE | -c CODE [arguments]

Runs Python again with those arguments, and with gpumem as the allocator of PyTorch and CuPy.

  --report PAGE.html  Record Python's stacks, and write a page that explains the out-of-memory error
                      that ends the script, or else its peak. Each rank and child gets a page beside it.
  --spill SIZE        Let tensors that do not fit use so much of the host's memory, such as 16GiB, for each GPU.
                      A step that needs it is slow, but does not fail.
"""

import os
import sys

from . import _children


def _options(arguments: list[str]) -> str:
    """Returns the letters of the options that are Python's and not the script's."""
    letters = ""
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-") or argument in ("-", "--"):
            break
        for position, letter in enumerate(argument[1:], start=2):
            if letter in "cm":
                return letters
            if letter in "WX-":  # a value or a long name follows
                if position == len(argument):
                    next(remaining, None)
                break
            letters += letter
    return letters


def _earlier_options() -> list[str]:
    """Returns the options that came before "-m gpumem", which may be joined to them, as in "-um gpumem"."""
    *options, last = sys.orig_argv[1 : 1 - len(sys.argv)]
    if last == "gpumem":
        last = options.pop() + last
    last = last.removesuffix("mgpumem")
    return options if last == "-" else [*options, last]


def _ask_for_report(name: str) -> None:
    """Refuses a bad name now, and not after a long run. The ending keeps a forgotten name from costing the script."""
    path = os.path.abspath(name)
    if not name.lower().endswith((".html", ".htm")):
        sys.exit(f"gpumem: --report needs the name of the page to write, such as run.html, and got {name!r}")
    if os.path.isdir(path) or not os.access(os.path.join(os.path.dirname(path), "."), os.W_OK | os.X_OK):
        sys.exit(f"gpumem: --report cannot write {path}: it must be a file in a folder that exists and is writable")
    os.environ[_children.REPORT] = f"{os.getpid()}:{path}"


def _allow_spill(size: str) -> None:
    """The library reads the size when CUDA starts. This only keeps a forgotten one from taking the script's name."""
    if not size[:1].isdigit():
        sys.exit(f"gpumem: --spill needs a size, such as 16GiB, and got {size!r}")
    os.environ["GPUMEM_SPILL"] = size


# The launcher's own options, which come first. Each takes a value.
_OWN_OPTIONS = {"--report": _ask_for_report, "--spill": _allow_spill}


def main() -> None:
    """Replaces this process, so that the script runs exactly as it would alone."""
    arguments = sys.argv[1:]
    while arguments and arguments[0].partition("=")[0] in _OWN_OPTIONS:
        option, joined, value = arguments.pop(0).partition("=")
        _OWN_OPTIONS[option](value if joined or not arguments else arguments.pop(0))
    if arguments in ([], ["-h"], ["--help"]):
        print(__doc__)
        sys.exit(0 if arguments else 2)
    arguments = _earlier_options() + arguments
    if set(_options(arguments)) & set("EIS"):
        sys.exit("gpumem: -E, -I and -S would keep it from loading; call gpumem.install() in the script instead")
    _children.prepare(os.environ)
    os.execv(sys.executable, [sys.executable, *arguments])


main()
