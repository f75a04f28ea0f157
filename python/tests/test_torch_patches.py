"""The wrappers around PyTorch's functions. Mocks take the place of PyTorch and of the backend, and log their calls together."""

import os
import pickle
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock, call, patch

import gpumem
import pytest


@pytest.fixture
def mocks():
    """Gives `torch` after the patches, `backend`, `originals` for what the patches replaced, and `log`."""
    log, torch = Mock(), Mock()
    names = "_cuda_synchronize _accelerator_synchronizeDevice _cuda_memorySnapshot _cuda_checkPoolLiveAllocations _cuda_init"
    for name in [*names.split(), "_accelerator_setAllocatorSettings", "_cuda_changeCurrentAllocator"]:
        setattr(torch._C, name, getattr(log.torch, name))
    torch.cuda.CUDAGraph.capture_end, torch.storage.TypedStorage._share_cuda_ = log.torch.capture_end, log.torch._share_cuda_
    torch._C._distributed_c10d = SimpleNamespace(Backend=type("Backend", (), {"register_mem_pool": log.torch.register_mem_pool}))
    torch.multiprocessing.reductions = ModuleType("reductions")
    with patch.dict(sys.modules, torch=torch, reductions=torch.multiprocessing.reductions), patch.dict(os.environ, GPUMEM_SAID=""):
        runpy.run_path(Path(gpumem.__file__).with_name("_torch_patches.py"), run_name="gpumem.patches")["apply"](log.backend)
        yield SimpleNamespace(torch=torch, backend=log.backend, originals=log.torch, log=log.mock_calls)


def test_backend_waits_before_pytorch_does(mocks):
    mocks.torch._C._cuda_synchronize()
    mocks.torch._C._accelerator_synchronizeDevice(1)
    assert mocks.log == [
        call.backend.gpumem_torch_synchronize(-1),
        call.torch._cuda_synchronize(),
        call.backend.gpumem_torch_synchronize(1),
        call.torch._accelerator_synchronizeDevice(1),
    ]


def test_only_a_capture_that_fails_is_abandoned(mocks):
    end, abandon = mocks.torch.cuda.CUDAGraph.capture_end, mocks.backend.gpumem_torch_abandon_capture
    graph = SimpleNamespace()
    end(graph)
    assert mocks.log == [
        call.backend.gpumem_torch_observe_capture(),
        call.backend.gpumem_torch_capturing_graph(),
        call.torch.capture_end(graph),
    ]
    mocks.originals.capture_end.side_effect, abandon.side_effect = KeyError, [None, b"gpumem: no such pool"]
    with pytest.raises(KeyError):
        end(graph)
    with pytest.raises(gpumem.Error, match="no such pool"):
        end(graph)


def test_registration_is_marked_even_if_it_fails(mocks):
    mocks.originals.register_mem_pool.side_effect = KeyError
    with pytest.raises(KeyError):
        mocks.torch._C._distributed_c10d.Backend.register_mem_pool("pool", symm=True)
    mark = call.backend.gpumem_torch_set_registering
    assert mocks.log == [mark(True), call.torch.register_mem_pool("pool", symm=True), mark(False)]


def test_only_gpumems_handles_need_gpumem_to_be_unpickled(mocks):
    handles = [(0, handle, 512) for handle in (b"@gpumem-1 a", b"theirs", None)]
    mocks.originals._share_cuda_.side_effect = handles
    sent = [pickle.dumps(mocks.torch.storage.TypedStorage._share_cuda_("storage")) for _ in handles]
    assert [*map(pickle.loads, sent)] == handles
    sys.modules["reductions"] = ModuleType("reductions")
    assert [*map(pickle.loads, sent[1:])] == handles[1:]
    with pytest.raises(AttributeError, match="receiver_must_run_on_gpumem"):
        pickle.loads(sent[0])


def test_snapshot_adds_the_references_that_pytorch_drops(mocks):
    pool = (0, int("1000"))
    before = sys.getrefcount(pool[1])
    mocks.torch._C._cuda_memorySnapshot(pool)
    mocks.torch._C._cuda_memorySnapshot(None)
    after = sys.getrefcount(pool[1])
    assert after == before + 1


@pytest.mark.parametrize("answers", [[True], [False, True], [False, False]])
def test_pool_is_checked_again_after_a_collection(mocks, answers):
    mocks.originals._cuda_checkPoolLiveAllocations.side_effect = answers
    with patch("gc.collect") as collect:
        assert mocks.torch._C._cuda_checkPoolLiveAllocations(0, (0, 1), set()) == answers[-1]
    assert collect.call_count == len(answers) - 1


def test_settings_made_after_the_import_are_adapted(mocks, capsys):
    os.environ["PYTORCH_ALLOC_CONF"] = "backend:cudaMallocAsync"
    mocks.torch._C._cuda_init()
    mocks.torch._C._accelerator_setAllocatorSettings("backend:native,pinned_num_register_threads:2")
    mocks.torch._C._cuda_changeCurrentAllocator("theirs")
    assert os.environ["PYTORCH_ALLOC_CONF"] == ""
    assert mocks.log == [
        call.torch._cuda_init(),
        call.torch._accelerator_setAllocatorSettings("pinned_num_register_threads:2"),
        call.torch._cuda_changeCurrentAllocator("theirs"),
    ]
    assert "does not run on gpumem" in capsys.readouterr().err
