"""The gpumem command. The subcommands that need Python start here, and a Go program inside this package does the rest."""

import os
import sys

from . import __version__, _build, _children, _doctor, _imports, _launch, _library
from ._errors import Error

_RUN_USAGE = f"""Usage: gpumem run [--report PAGE.html] [--spill SIZE] COMMAND [arguments]

Runs any command, such as python, torchrun, accelerate or jupyter. Every Python process that it starts
has gpumem as the allocator of PyTorch and CuPy.
{_launch.OPTIONS}"""

_BUILD_USAGE = """Usage: gpumem build

Compiles gpumem's backend for the installed PyTorch, and stores it inside the gpumem package. It needs no GPU.
After that, programs need no compiler, no CUDA headers and no writable home folder."""

_HELP = (["-h"], ["--help"])


def _run(arguments: list[str]) -> int:
    command = _launch.take_options(arguments)
    if command[:1] == ["--"]:
        del command[0]
    if not command or command[0][:1] in ("", "-"):
        return _usage(_RUN_USAGE, command)
    _children.prepare()
    os.environ[_children.SWITCH] = "1"
    try:
        _launch.become(command[0], command)
    except OSError as error:
        hint = f"; to run a script, use `gpumem run python {command[0]}`" if command[0].endswith(".py") else ""
        print(f"gpumem: cannot run {command[0]}: {error.strerror}{hint}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does


def _build_ahead(arguments: list[str]) -> int:
    if arguments:
        return _usage(_BUILD_USAGE, arguments)
    torch = _imports.torch_alone()
    if not torch:
        raise Error(f"gpumem: {sys.executable} has no PyTorch to build for; CuPy needs no build")
    _build.check_release(torch)
    print(_build.build_into_package(torch))
    return 0


def _usage(text: str, arguments: list[str]) -> int:
    """Prints a subcommand's help, and returns a failure's status unless the arguments asked for the help."""
    if arguments in _HELP:
        print(text)
        return 0
    print(f"gpumem: unexpected argument {arguments[0]}\n\n{text}" if arguments else text, file=sys.stderr)
    return 2


def main() -> int:
    """Runs one command line, and returns its exit status. pip installs this function as `gpumem`."""
    try:
        match sys.argv[1:]:
            case ["run", *arguments]:
                return _run(arguments)
            case ["build", *arguments]:
                return _build_ahead(arguments)
            case ["doctor", *arguments] if not {"-h", "--help"} & set(arguments):
                return _doctor.examine(arguments)
            case ["--version"]:
                print("gpumem", __version__)
                return 0
        _launch.become(str(_library.path("gpumem")), ["gpumem", *sys.argv[1:]])
    except Error as error:
        print(_build.with_compiler_output(error), file=sys.stderr)
        return 1
