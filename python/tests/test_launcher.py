"""These need neither a GPU nor PyTorch: a module of a few lines takes its place."""

import pytest


def fake_torch(folder, version="2.11.0", cuda="'13.0'", started=False):
    (folder / "torch.py").write_text(
        "from types import SimpleNamespace as N\n"
        f"__version__, version, cuda = {version!r}, N(cuda={cuda}, git_version=''), N(is_initialized=lambda: {started})\n"
    )
    return folder


@pytest.mark.parametrize("launcher", ["-O -m gpumem", "-Om gpumem", "-O -mgpumem", "-Omgpumem", "-m gpumem -O"])
def test_script_runs_as_it_would_alone(python, tmp_path, launcher):
    script = tmp_path / "script.py"
    script.write_text("import sys\nprint(__name__, sys.argv, sys.path, sys.flags.optimize, 'torch' in sys.modules)\nsys.exit(3)")
    alone, launched = python("-O", script, "-I", "x"), python(*launcher.split(), script, "-I", "x")
    assert (launched.returncode, launched.stdout, launched.stderr) == (3, alone.stdout, "")


def test_options_that_would_skip_gpumem_are_refused(python):
    assert "-I" in python("-m", "gpumem", "-W", "ignore", "-uI", "-c", "pass").stderr
    assert python("-m", "gpumem", "-Wignore::ImportWarning", "-c", "print('-I')").stdout == "-I\n"
    assert python("-m", "gpumem").returncode == 2


def test_hidden_sitecustomize_still_runs(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    assert python("-m", "gpumem", "-c", "import sitecustomize as s; print(s.mark)", path=[tmp_path]).stdout == "theirs\n"


def test_children_get_gpumem(python, tmp_path):
    code = "import gpumem, subprocess, sys; gpumem.install(); subprocess.run([sys.executable, '-c', 'import torch'])"
    assert "PyTorch 1.0 is not supported" in python("-c", code, path=[fake_torch(tmp_path, "1.0")]).stderr


@pytest.mark.parametrize("code", ["import torch, gpumem; gpumem.install()", "import gpumem; gpumem.install(); import torch"])
@pytest.mark.parametrize(
    ("torch", "environment", "words"),
    [
        ({"version": "2.1.0"}, {}, "PyTorch 2.1.0 is not supported"),
        ({"cuda": None}, {}, "without CUDA"),
        ({"started": True}, {}, "already started CUDA"),
        ({}, {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, "remove its backend setting"),
        ({}, {"CXX": "no-such-compiler"}, "no-such-compiler was not found"),
    ],
)
def test_refusals_name_the_cause(python, tmp_path, code, torch, environment, words):
    result = python("-c", code, path=[fake_torch(tmp_path, **torch)], XDG_CACHE_HOME=str(tmp_path), **environment)
    assert result.returncode == 1
    assert words in result.stderr.splitlines()[-1]


def test_library_on_the_simulated_device(python, tmp_path):
    code = """
import ctypes, gpumem, json
from gpumem import _library
library = _library.Library(_library.Config(simulated_devices=1))
gpumem.set_limit(64 << 20)
address = ctypes.c_void_p()
library.call("alloc", _library.Stream(), 1000, 0, 0, address)
gpumem.save_snapshot("saved.json")
json.load(open("saved.json"))
print(gpumem.memory()["live"], gpumem.memory()["limit"])
library.functions["free_quickly"](address)
gpumem.trim()
print(gpumem.memory()["reserved"], gpumem.memory()["peak_live"])
gpumem.memory(1)
"""
    result = python("-c", code)
    assert result.stdout == f"1024 {64 << 20}\n0 1024\n"
    assert "no device 1" in result.stderr
