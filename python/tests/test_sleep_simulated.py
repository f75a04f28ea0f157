"""Sleep, pools, elastic arrays and budgets on the simulated device, through stand_ins/cupy.py."""

import json
import threading
from pathlib import Path

import gpumem
import pytest
from test_cupy_simulated import MIB, simulated


def reserved(device=0):
    return gpumem.memory(device)["reserved"]


@simulated()
def test_sleep_covers_every_device_and_says_what_stayed(cupy, pool):
    held = [cupy.cuda.alloc(3 * MIB)]
    with gpumem.Pool("kv") as kv:
        held.append(cupy.cuda.alloc(8 * MIB))
    with gpumem.Pool("buckets", plain=True):
        held.append(cupy.cuda.alloc(4 * MIB))
    cupy.cuda.Device(1).use()
    held.append(cupy.cuda.alloc(5 * MIB))
    assert gpumem.sleep(discard=[kv]) == (18 * MIB, 8 * MIB, {"plain pools": 4 * MIB})
    assert (reserved(0), reserved(1)) == (4 * MIB, 0)
    cupy.cuda.Device(2).use()  # which is not in use yet
    for refused in (lambda: cupy.cuda.alloc(1), cupy.cuda.Graph().launch, gpumem.sleep, kv.wake):
        with pytest.raises(gpumem.Error, match="wake it first"):
            refused()
    held.pop()
    gpumem.set_limit(5 * MIB)
    with pytest.raises(gpumem.OutOfMemoryError):
        gpumem.wake()
    gpumem.set_limit(None)
    gpumem.wake(leave=[kv])
    assert reserved() == 8 * MIB
    with pytest.raises(gpumem.Error, match='may use pool "kv"'):
        cupy.cuda.Graph().launch()
    kv.wake()
    cupy.cuda.Graph().launch()
    assert cupy.machine.calls[-1] == ("launch",)


@simulated()
def test_pools_nest_belong_to_a_thread_and_have_limits(cupy, pool):
    held = []

    def allocate(size):
        held.append(cupy.cuda.alloc(size * MIB))

    with gpumem.Pool("outer <b>", limit=10 * MIB) as outer:
        allocate(1)
        with gpumem.Pool("inner", read_only=True) as inner:
            allocate(2)
        thread = threading.Thread(target=allocate, args=(4,))
        thread.start(), thread.join()
        allocate(8)
        with pytest.raises(MemoryError, match="outer <b>"):
            allocate(2)
        cupy.cuda.Device(1).use()
        allocate(16)
    assert (outer.memory()["live"], outer.memory()["limit"], inner.memory()["live"]) == (9 * MIB, 10 * MIB, 2 * MIB)
    gpumem.Pool("inner", read_only=True, device=0).sleep()
    assert inner.memory()["reserved"] == 0
    gpumem.wake()
    assert inner.memory()["reserved"] == 2 * MIB
    gpumem.save_snapshot("saved.json")
    assert json.dumps("inner") in Path("saved.json").read_text()
    outer.close(), outer.close()
    with pytest.raises(gpumem.Error, match="no pool"):
        outer.sleep()


@simulated()
def test_a_pool_that_is_left_out_of_order_leaves_the_later_one_entered(cupy, pool):
    first, second = gpumem.Pool("first"), gpumem.Pool("second")
    first.__enter__()
    with second:
        first.__exit__()
        held = [cupy.cuda.alloc(MIB)]
    held.append(cupy.cuda.alloc(MIB))
    assert (first.memory()["live"], second.memory()["live"]) == (0, MIB)


@simulated()
def test_a_pools_limit_covers_its_elastic_arrays_too(cupy, pool):
    with gpumem.Pool("kv", limit=100 * MIB) as kv:
        cache = gpumem.elastic((256, MIB), "b")
        cache.back(0, 90)
        with pytest.raises(MemoryError):
            cupy.cuda.alloc(20 * MIB)
        with pytest.raises(gpumem.OutOfMemoryError):
            cache.back(90, 120)
    assert kv.memory()["live"] == 90 * MIB
    del cache
    assert kv.memory()["live"] == 0


@simulated()
def test_elastic_array_has_memory_under_its_rows_until_it_goes(cupy, pool):
    with gpumem.Pool("kv") as kv:
        cache = gpumem.elastic((100_000, 16, 1024), "h")  # 32 KiB a row, and larger than the device
    assert reserved() == 0
    cache.back(0, 512)
    cache.give_back(250, 512)
    gpumem.trim()
    assert reserved() == kv.memory()["reserved"] == 8 * MIB
    with pytest.raises(gpumem.OutOfMemoryError):
        cache.back(0, 100_000)
    array = cache.tensor
    del cache
    gpumem.trim()
    assert reserved() == 8 * MIB
    del array
    gpumem.trim()
    assert reserved() == 0


@simulated()
def test_budget_leaves_room_for_the_warm_up_and_the_headroom(cupy, pool):
    def step():
        return len([cupy.cuda.alloc(size * MIB // 2) for size in (1, 1, 200, 56)])

    gpumem.set_headroom(100 * MIB)
    with pytest.raises(KeyError), gpumem.budget() as failed:
        raise KeyError
    with pytest.raises(gpumem.Error, match="only once"):
        _ = failed.bytes
    with gpumem.budget() as budget:
        step()
    assert 0 <= cupy.DEVICE_BYTES - (100 + 129) * MIB - budget.bytes <= 48 * MIB
    cache = gpumem.elastic((budget.bytes + 64 * MIB,), "b")
    cache.back(0, budget.bytes)
    with pytest.raises(gpumem.OutOfMemoryError):
        cache.back(0, budget.bytes + 64 * MIB)
    assert step() == 4


@simulated()
def test_bad_arguments_name_the_cause(cupy, pool):
    cache = gpumem.elastic((10, 10), "f")
    for error, words, call in [
        (ValueError, "read-only", lambda: gpumem.Pool("a", plain=True, read_only=True)),
        (ValueError, "null", lambda: gpumem.Pool("a\0b")),
        (ValueError, "a limit of 0", lambda: gpumem.Pool("a", limit=0)),
        (TypeError, "float", lambda: gpumem.Pool("a", limit=1e9)),
        (gpumem.Error, "no device 7", lambda: gpumem.Pool("a", device=7)),
        (gpumem.Error, "another kind", lambda: (gpumem.Pool("b"), gpumem.Pool("b", plain=True))),
        (gpumem.Error, "able to sleep", lambda: gpumem.Pool("c", plain=True).sleep()),
        (ValueError, "headroom of -1", lambda: gpumem.set_headroom(-1)),
        (ValueError, "shape", lambda: gpumem.elastic((0, 4), "f")),
        (ValueError, "bytes", lambda: gpumem.elastic((1 << 40, 1 << 40), "f")),
        (gpumem.Error, "1 TiB", lambda: gpumem.elastic((1 << 40,), "f")),
        (IndexError, "rows 5 to 11", lambda: cache.back(5, 11)),
        (IndexError, "rows 5 to 4", lambda: cache.give_back(5, 4)),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_sleep_without_an_install_is_refused(python):
    assert "neither PyTorch nor CuPy runs on gpumem" in python("-c", "import gpumem; gpumem.sleep()").stderr
