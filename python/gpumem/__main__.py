"""Usage: python -m gpumem [--report PAGE.html] [--spill SIZE] [Python's options] SCRIPT | -m MODULE | -c CODE [arguments]

Runs Python again with those arguments, and with gpumem as the allocator of PyTorch and CuPy.
"""

import sys

from . import _children, _launch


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


def main() -> None:
    """Replaces this process, so that the script runs exactly as it would alone."""
    arguments = _launch.take_options(sys.argv[1:])
    if arguments in ([], ["-h"], ["--help"]):
        print(__doc__, _launch.OPTIONS, sep="")
        sys.exit(0 if arguments else 2)
    arguments = _earlier_options() + arguments
    if set(_options(arguments)) & set("EIS"):
        sys.exit("gpumem: -E, -I and -S would keep it from loading; call gpumem.install() in the script instead")
    _children.prepare()
    _launch.become(sys.executable, [sys.executable, *arguments])


main()
