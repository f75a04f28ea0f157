"""Records a few training steps in run.pickle, for `gpumem replay` and `gpumem snapshot`. It works on any allocator."""

import torch


def run_a_few_steps() -> None:
    model = torch.nn.Linear(1024, 1024, device="cuda")
    for length in (512, 4096, 1024):
        model(torch.randn(length, 1024, device="cuda")).square().mean().backward()


torch.cuda.memory._record_memory_history(max_entries=1_000_000)
try:
    run_a_few_steps()
finally:  # so that a run that fails is saved too
    torch.cuda.memory._dump_snapshot("run.pickle")
print("Wrote run.pickle")
