import json
import re

import gpumem
import pytest
import torch

TRAIN = """
import os, sys, torch
torch.cuda.set_per_process_memory_fraction((1 << 30) / torch.cuda.mem_get_info()[1])

def load_weights():
    return torch.zeros(300 << 18, device="cuda")

def forward(layers):
    return [torch.zeros(100 << 18, device="cuda") for _ in range(layers)]

def attend():
    return torch.zeros(400 << 18, device="cuda")

class Greedy(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x + 1)
    backward = staticmethod(lambda context, gradient: (forward(5), attend()))

weights = load_weights()
"""


@pytest.mark.parametrize("step", ["forward(5), attend()", "Greedy.apply(torch.ones((), device='cuda', requires_grad=True)).backward()"])
def test_page_names_the_line_that_ran_out_of_memory(python, tmp_path, step):
    (tmp_path / "train.py").write_text(TRAIN + step)
    result = python("-m", "gpumem", "--report", "run.html", "train.py")
    page = (tmp_path / "run.html").read_text()
    assert result.returncode == 1
    assert "torch.OutOfMemoryError" in result.stderr
    assert "at the out-of-memory error" in page
    assert "a request for 400MiB failed, because 800MiB of live data" in page
    assert re.search(r"Asked by.*attend \(train.py:12\)", page)
    assert "load_weights (train.py:6)" in page


def test_each_rank_of_torchrun_has_a_page(launch, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    launch(TRAIN + "forward(1 + int(os.environ['RANK'])); print('done')", "--report", "run.html", *torchrun)
    first, second = sorted(tmp_path.glob("run*.html"))
    assert re.fullmatch(r"run\.rank0\.pid\d+\.html", first.name)
    assert "Live memory peaked at 400MiB" in first.read_text()
    assert "Live memory peaked at 500MiB" in second.read_text()


def test_report_keeps_the_scripts_own_history_settings(launch):
    code = """
import torch
assert not torch.cuda.is_initialized()
torch.cuda.memory._record_memory_history(max_entries=5, stacks="python")
for _ in range(10):
    torch.empty(1, device="cuda")
print(len(torch.cuda.memory._snapshot()["device_traces"][0]))
"""
    assert launch(code, "--report", "run.html").last == "5"


def test_saved_snapshot_has_pythons_stacks(tmp_path):
    def make_the_tensor():
        return torch.empty(12345, dtype=torch.uint8, device="cuda")

    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        kept = make_the_tensor()
        gpumem.save_snapshot(tmp_path / "run.json")
    finally:
        torch.cuda.memory._record_memory_history(None)
    snapshot = json.loads((tmp_path / "run.json").read_text())["snapshots"][0]
    [block] = [b for segment in snapshot["segments"] for b in segment["blocks"] if b["addr"] == hex(kept.data_ptr())]
    [event] = [e for e in snapshot["history"] if e["action"] == "alloc"]
    assert block["site"] == event["site"]
    assert snapshot["frames"][snapshot["sites"][block["site"]]["frames"][0]]["function"] == "make_the_tensor"
