import gpumem
import pytest
import torch

cupy = pytest.importorskip("cupy")

MIB = 1 << 20


def test_one_cache_and_one_limit():
    gpumem.set_limit(gpumem.memory()["reserved"] + 128 * MIB)
    x = cupy.ones(100 * MIB, dtype=cupy.uint8)
    assert torch.from_dlpack(x)[-1].item() == 1
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    del x
    y = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit"):
        cupy.empty(100 * MIB, dtype=cupy.uint8)
    del y
    assert cupy.empty(0).size == 0


def test_streams_come_and_go_with_work_unfinished():
    totals = []
    for n in range(100):
        with cupy.cuda.Stream(non_blocking=True):
            totals.append(cupy.full(MIB, n, dtype=cupy.int64).sum())
    cupy.cuda.Device().synchronize()
    assert [int(total) for total in totals] == [n * MIB for n in range(100)]


def test_allocation_in_cupys_capture_is_refused():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(gpumem.Error, match="captur"):
            cupy.empty(1)
        stream.end_capture()
