"""`gpumem run`, `build` and `doctor`, and GPUMEM=1, on a copy of the package that is installed as pip would install it."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import gpumem
import pytest

PACKAGE = Path(gpumem.__file__).parent
IS_ON = "import sys; print('gpumem' in sys.modules)"

# Importing PyTorch loads the three libraries that the backend links against.
TORCH = """
import ctypes
from types import SimpleNamespace as N
__version__, version, cuda = "2.11.0", N(cuda="13.0", git_version=""), N(is_initialized=lambda: False)
loaded = [ctypes.CDLL(f"{__path__[0]}/lib/{name}.so") for name in ("libc10", "libc10_cuda", "libcudart")]
"""

# Writes an empty library to its last argument.
COMPILER = """#!/bin/sh
[ "$1" = --version ] && echo "stand-in 1.0" && exit
for output; do :; done
exec cc -shared -xc /dev/null -o "$output"
"""


class Environment:
    """A virtual environment with nothing in it."""

    def __init__(self, root):
        venv.create(root, symlinks=True)
        self.root, self.python = root, root / "bin/python"
        self.packages = Path(sysconfig.get_path("purelib", "venv" if sys.version_info >= (3, 11) else "posix_prefix", {"base": root}))

    def add_gpumem(self):
        shutil.copytree(PACKAGE, self.packages / "gpumem", ignore=shutil.ignore_patterns("backend-*"))
        shutil.copy(PACKAGE.parent / "gpumem.pth", self.packages)
        return self

    def add_torch(self):
        libraries, headers = self.packages / "torch/lib", self.packages / "nvidia/cu13/include"
        libraries.mkdir(parents=True)
        (libraries.parent / "__init__.py").write_text(TORCH)
        (headers / "crt").mkdir(parents=True)
        (headers / "crt/host_defines.h").touch()
        (headers / "cuda_runtime_api.h").write_text("#define CUDART_VERSION 13000\n")
        (self.root / "compiler").write_text(COMPILER)
        (self.root / "compiler").chmod(0o755)
        for name in ("libc10", "libc10_cuda", "libcudart"):
            subprocess.run([self.root / "compiler", libraries / f"{name}.so"], check=True)
        return self

    def run(self, *arguments, **variables):
        base = {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": str(self.root / "cache"), "CXX": str(self.root / "compiler")}
        return subprocess.run([self.python, *arguments], cwd=self.root, env=base | variables, capture_output=True, text=True, check=False)

    def gpumem(self, *arguments, **variables):
        return self.run("-c", "import sys, gpumem._command as c; sys.exit(c.main())", *arguments, **variables)


@pytest.fixture
def installed(tmp_path):
    return Environment(tmp_path / "installed").add_gpumem()


@pytest.mark.parametrize("variables", [{}, {"GPUMEM": ""}, {"GPUMEM": "0"}, {"GPUMEM_REPORT": "run.html", "GPUMEM_SPILL": "1GiB"}])
def test_an_installed_gpumem_changes_nothing_until_asked(installed, variables):
    code = "import os, sys; print(sorted(sys.modules), sys.path, sys.meta_path, sorted(os.environ.items()))"
    with_gpumem = installed.run("-c", code, **variables)
    (installed.packages / "gpumem.pth").write_text("#")  # from Python 3.13 on, reading any such file imports a codec
    assert (with_gpumem.stdout, with_gpumem.stderr) == (installed.run("-c", code, **variables).stdout, "")


@pytest.mark.parametrize("options", [[], ["-I"]])
def test_the_variable_installs_gpumem_when_pytorch_is_imported(installed, options):
    result = installed.add_torch().run(*options, "-c", "print('started'); import torch", GPUMEM="1", CXX="no-such-compiler")
    assert result.stdout == "started\n"
    assert "no-such-compiler was not found" in result.stderr


def test_another_value_of_the_variable_is_named_once(installed):
    child = "import os, subprocess, sys; subprocess.run([sys.executable, '-c', 'import torch; print(1)'])"
    result = installed.add_torch().run("-c", child, GPUMEM="true", CXX="no-such-compiler")
    assert (result.stdout, result.stderr) == ("1\n", "gpumem: staying off, since GPUMEM must be 1 or 0 and is 'true'\n")


@pytest.mark.parametrize(("name", "value"), [("GPUMEM_REPORT", "no/run.html"), ("GPUMEM_REPORT", "1"), ("GPUMEM_SPILL", "lots")])
def test_a_bad_variable_is_refused_before_the_run(installed, name, value):
    assert f"gpumem: {name} " in installed.add_torch().run("-c", "import torch", GPUMEM="1", **{name: value}).stderr
    assert installed.gpumem("run", "echo", "ran", **{name: value}).stderr.startswith(f"gpumem: {name} ")


def test_run_reaches_any_python_behind_a_shell(installed, tmp_path):
    other = Environment(tmp_path / "other")
    script = '"$0" -c "$2"; "$1" -c "$2"; GPUMEM=0 "$0" -c "$2"; exit 7'
    result = installed.gpumem("run", "sh", "-c", script, installed.python, other.python, IS_ON)
    assert (result.returncode, result.stdout, result.stderr) == (7, "True\nTrue\nFalse\n", "")


def test_a_launcher_overrides_the_variable(installed):
    assert installed.run("-m", "gpumem", "-c", IS_ON, GPUMEM="0").stdout == "True\n"
    assert installed.gpumem("run", installed.python, "-c", IS_ON, GPUMEM="0").stdout == "True\n"


def test_run_takes_only_the_options_before_the_command(installed):
    command = ["sh", "-c", 'echo "$GPUMEM_SPILL $GPUMEM_REPORT $0 $1"', "--spill", "2GiB"]
    result = installed.gpumem("run", "--spill=1GiB", "--report", "run.html", "--", *command, GPUMEM_SPILL="3GiB")
    assert result.stdout == f"1GiB {installed.root}/run.html --spill 2GiB\n"


def test_run_does_not_pass_on_pythons_ignored_signals(installed):
    assert installed.gpumem("run", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run"], 2, "Usage: gpumem run"),
        (["run", "--help"], 0, "GPUMEM_SPILL"),
        (["run", "--spil", "1GiB", "true"], 2, "unexpected argument --spil"),
        (["run", "train.py"], 127, "use `gpumem run python train.py`"),
        (["run", "./pyvenv.cfg"], 126, "Permission denied"),
        (["run", ""], 2, "Usage: gpumem run"),
        (["build"], 1, "has no PyTorch"),
        (["build", "now"], 2, "unexpected argument now"),
        (["doctor", "--help"], 0, "--driver"),
        (["--version"], 0, f"gpumem {gpumem.__version__}\n"),
    ],
)
def test_the_command_explains_itself(installed, arguments, status, words):
    result = installed.gpumem(*arguments)
    assert result.returncode == status
    assert words in result.stdout + result.stderr


def test_a_built_environment_needs_no_compiler_headers_or_home_wherever_it_is_copied(installed, tmp_path):
    built = installed.add_torch().gpumem("build", GPUMEM="1")
    assert Path(built.stdout.strip()).parent == installed.packages / "gpumem/lib"
    assert not (installed.root / "cache").exists()

    copy = Environment(tmp_path / "copy")
    shutil.copytree(installed.packages, copy.packages, ignore=shutil.ignore_patterns("nvidia"), dirs_exist_ok=True)
    result = copy.gpumem("doctor", "--driver", "sim", XDG_CACHE_HOME="/proc/none")
    assert (result.returncode, result.stderr, result.stdout.count("missing, but not needed")) == (0, "", 2)
    assert f"backend         {copy.packages}/gpumem/lib/backend-" in result.stdout


def test_another_build_of_pytorch_does_not_get_the_old_backend(installed):
    first = installed.add_torch().gpumem("build").stdout
    again = installed.gpumem("build")
    assert (again.stdout, again.stderr) == (first, "")
    with (installed.packages / "torch/lib/libc10_cuda.so").open("ab") as library:
        library.write(b"rebuilt")
    assert installed.gpumem("build").stdout not in ("", first)


@pytest.mark.parametrize("command", [["build"], ["doctor", "--driver=sim"]])
@pytest.mark.parametrize(
    ("compiler", "words"),
    [
        ("no-such-compiler", "no-such-compiler was not found"),
        ("sh -c 'echo no such member >&2; exit 1'", "\nno such member\n"),
        ("""sh -c 'for last; do :; done; [ -z "$last" ] || echo junk > "$last"'""", "does not load"),
    ],
)
def test_a_failed_build_names_its_cause(installed, command, compiler, words):
    result = installed.add_torch().gpumem(*command, CXX=compiler)
    assert result.returncode == 1
    assert words in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


def test_doctor_describes_the_python_side(installed):
    result = installed.add_torch().gpumem("doctor", "--driver", "sim")
    assert result.returncode == 0
    for finding in ("Simulated GPU", gpumem.__version__, "puts this Python on gpumem", "2.11.0, for CUDA 13.0", "stand-in 1.0", "13.0, in"):
        assert finding in result.stdout
    assert result.stdout.endswith("skipped, since it needs a GPU\n")

    (installed.packages / "gpumem.pth").unlink()
    assert "has no effect" in installed.gpumem("doctor", "--driver", "sim").stdout


def test_doctor_fails_when_the_self_test_does(installed):
    (installed.packages / "gpumem/lib/gpumem").write_text("#!/bin/sh\n")  # the Go half finds a working GPU
    result = installed.add_torch().gpumem("doctor")
    assert result.returncode == 1
    assert "self-test       FAILED: it ended with status 1" in result.stdout


def test_doctor_names_a_pytorch_that_cannot_be_imported(installed):
    (installed.packages / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    result = installed.gpumem("doctor", "--driver", "sim")
    assert (result.returncode, result.stderr) == (1, "gpumem: PyTorch is installed, but importing it fails: libcudnn.so.9 is missing\n")
