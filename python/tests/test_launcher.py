"""These need neither a GPU nor PyTorch: a module of a few lines takes its place."""

import os

import pytest
from gpumem import Error, _build, _torch_settings


def fake_torch(folder, version="2.11.0", cuda="'13.0'", started=False):
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text(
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


@pytest.mark.parametrize(("mode", "words"), [("preload", "Call gpumem.sleep"), ("torch", "paused weights")])
def test_memory_saver_pauses_or_says_why_not(python, tmp_path, mode, words):
    (tmp_path / "torch_memory_saver.py").write_text(
        "from types import SimpleNamespace\n"
        "class TorchMemorySaver:\n"
        f"    _impl = SimpleNamespace(_hook_mode={mode!r})\n"
        "    def pause(self, tag): print('paused', tag)\n"
    )
    result = python("-m", "gpumem", "-c", "import torch_memory_saver as t; t.TorchMemorySaver().pause(tag='weights')", path=[tmp_path])
    assert words in result.stdout + result.stderr
    assert (result.returncode == 0) == (mode == "torch")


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
        ({}, {"CXX": "no-such-compiler"}, "no-such-compiler was not found"),
    ],
)
def test_refusals_name_the_cause(python, tmp_path, code, torch, environment, words):
    result = python("-c", code, path=[fake_torch(tmp_path, **torch)], XDG_CACHE_HOME=str(tmp_path), **environment)
    assert result.returncode == 1
    assert words in result.stderr.splitlines()[-1]


def test_newer_pytorch_is_tried_and_called_untested_once(python, tmp_path):
    code = """
import gpumem, subprocess, sys
gpumem.install()
subprocess.run([sys.executable, "-c", "import torch"])
"""
    options = {"path": [fake_torch(tmp_path, "3.0.0a0+git1")], "XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    alone = python("-c", code, **options).stderr
    assert "trying PyTorch 3.0.0a0+git1, which is untested" in alone
    assert "no-such-compiler was not found" in alone
    with_parent = python("-m", "gpumem", "-c", f"try: import torch\nexcept RuntimeError: pass\n{code}", **options).stderr
    assert with_parent.count("untested") == 1


def test_backend_that_does_not_compile_is_explained(python, tmp_path):
    cuda_headers(tmp_path / "nvidia/cu13/include", 13000, crt=True)
    code = "import gpumem._build; gpumem._build._loaded = str; gpumem.install(); import torch"
    compiler = "/bin/sh -c 'echo no such member >&2; exit 1'"
    result = python("-c", code, path=[fake_torch(tmp_path, "2.99.0")], XDG_CACHE_HOME=str(tmp_path), CXX=compiler)
    assert "\nno such member\n" in result.stderr
    assert "does not compile against PyTorch 2.99.0" in result.stderr.splitlines()[-1]


def cuda_headers(folder, version=None, crt=False):
    (folder / "crt").mkdir(parents=True)
    if version:
        (folder / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {version}\n")
    if crt:
        (folder / "crt/host_defines.h").touch()
    return folder


def test_cuda_headers_are_those_of_pytorchs_version(tmp_path):
    older = cuda_headers(tmp_path / "nvidia/cu12/include", 12040)
    thirteen = cuda_headers(tmp_path / "nvidia/cu13/include", 13000, crt=True)
    twelve = cuda_headers(tmp_path / "nvidia/cuda_runtime/include", 12080)
    assert _build.cuda_headers(tmp_path / "torch", "12.8")[0] == twelve
    assert _build.cuda_headers(tmp_path / "torch", "12.4")[0] == older
    assert _build.cuda_headers(tmp_path / "torch", "12.1")[0] in (older, twelve)
    assert _build.cuda_headers(tmp_path / "torch", "13.0") == [thirteen, thirteen]
    with pytest.raises(Error, match="headers of CUDA 99"):
        _build.cuda_headers(tmp_path / "torch", "99.0")


@pytest.mark.parametrize(
    ("name", "value", "adapted", "words"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", "", "in place of backend:cudaMallocAsync"),
        ("PYTORCH_ALLOC_CONF", "pinned_num_register_threads:2, backend : native", "pinned_num_register_threads:2", "backend:native"),
        ("PYTORCH_ALLOC_CONF", "roundup_power2_divisions:[32:4,>:1],expandable_segments:True", None, "divisions, expandable_segments\n"),
        ("PYTORCH_ALLOC_CONF", "per_process_memory_fraction:0.5", None, None),
        ("NCCL_GRAPH_REGISTER", "1", "0", "turning off NCCL_GRAPH_REGISTER"),
        ("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "True", "0", "turning off TORCH_NCCL"),
        ("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "false", None, None),
    ],
)
def test_settings_that_do_not_apply_are_named_once(monkeypatch, capsys, name, value, adapted, words):
    monkeypatch.setattr(os, "environ", {name: value})
    _torch_settings.adapt_environment()
    _torch_settings.adapt_environment()
    said = capsys.readouterr().err
    assert os.environ[name] == (value if adapted is None else adapted)
    assert (said.count("\n"), words in said) == (1, True) if words else said == ""


def test_library_on_the_simulated_device(python, tmp_path):
    code = """
import ctypes, gpumem, json, simulated_machine
from gpumem import _library
simulated_machine.start(1)
library = _library.load()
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
    result = python("-c", code, path=[os.path.join(os.path.dirname(__file__), "stand_ins")])
    assert result.stdout == f"1024 {64 << 20}\n0 1024\n"
    assert "no device 1" in result.stderr
