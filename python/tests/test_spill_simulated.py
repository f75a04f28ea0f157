"""Spill on the simulated device, through stand_ins/cupy.py."""

import contextlib
import gc
import os
import tempfile
import threading

import gpumem
import pytest
from test_cupy_simulated import MIB, simulated


@contextlib.contextmanager
def logged():
    """Gives a list that ends up with the lines which the library wrote to standard error."""
    lines, original = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original, 2)
        file.seek(0)
        lines += file


@simulated()
def test_spill_comes_after_garbage_and_names_its_line(cupy, pool):
    gpumem.set_limit(64 * MIB)
    gpumem.set_spill(100 * MIB)
    gc.disable()
    cycle = [cupy.cuda.alloc(40 * MIB)]
    cycle.append(cycle)
    del cycle
    with logged() as lines:
        held = [cupy.cuda.alloc(40 * MIB)]
        assert gpumem.memory()["peak_host"] == 0
        held += [cupy.cuda.alloc(40 * MIB), cupy.cuda.alloc(MIB)]
    (line,) = lines
    assert all(part in line for part in ("size=40MiB", "test_spill_simulated.py:", "no_spill"))
    assert gpumem.memory().items() >= {"live": 81 * MIB, "reserved": 64 * MIB, "spilled": 17 * MIB, "host": 18 * MIB}.items()
    held.clear()
    assert gpumem.memory()["spilled"] == 0  # a buffer on a shelf would still count
    gpumem.trim()
    assert gpumem.memory()["host"] == 0


@simulated(GPUMEM_SPILL="100MiB")
def test_a_batch_size_finder_sees_the_device_alone_under_no_spill(cupy, pool):
    gpumem.set_limit(64 * MIB)

    def largest_batch():
        for batch in (256, 128, 64, 32):
            with contextlib.suppress(MemoryError):
                cupy.cuda.alloc(batch * MIB)
                return batch

    with gpumem.no_spill():
        with pytest.raises(KeyError), gpumem.no_spill():
            raise KeyError
        found = []
        thread = threading.Thread(target=lambda: found.append(largest_batch()))
        thread.start(), thread.join()
        assert found == [64]
    with logged():
        assert largest_batch() == 128
    gpumem.set_spill(None)
    assert largest_batch() == 64
    with pytest.raises(ValueError, match="a spill of -1 bytes"):
        gpumem.set_spill(-1)


def test_the_launcher_passes_the_size_on_and_refuses_a_forgotten_one(python):
    code = "import os; print(os.environ['GPUMEM_SPILL'])"
    assert python("-m", "gpumem", "--spill", "16GiB", "-c", code).stdout == "16GiB\n"
    result = python("-m", "gpumem", "--spill", "train.py", "--epochs", "3")
    assert (result.returncode, result.stderr) == (1, "gpumem: --spill needs a size, such as 16GiB, and got 'train.py'\n")


def test_naming_the_line_inside_an_operator_loses_no_signal(python):
    code = """
import ctypes, functools, operator, signal
from gpumem import _spill
signal.signal(signal.SIGINT, signal.default_int_handler)
text, call = ctypes.create_string_buffer(512), functools.partial
write = ctypes.cast(_spill.site_writer(), ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_size_t))  # without Python's lock
# No Python code runs between these two calls, as none does inside an operator.
calls = [call(ctypes.CDLL(None)["raise"], signal.SIGINT.value), call(write, text, 512)]
try:
    list(map(operator.methodcaller("__call__"), calls))
except KeyboardInterrupt:
    print(text.value.decode())
"""
    result = python("-c", code)
    assert (result.stdout, result.stderr) == ("<string>:10 in <module>\n", "")
