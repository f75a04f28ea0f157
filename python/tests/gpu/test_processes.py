def test_forks_before_and_after_cuda_starts(launch):
    code = """
import os, torch
if os.fork() == 0:
    os._exit(int(torch.ones(3, device="cuda").sum().item()))
before = os.waitstatus_to_exitcode(os.wait()[1])

tensors = [torch.ones(9, device="cuda") for _ in range(1000)]
loader = torch.utils.data.DataLoader(
    range(64), batch_size=8, num_workers=2, multiprocessing_context="fork", pin_memory=True, worker_init_fn=lambda _: tensors.clear()
)
print(before, sum(batch.cuda().sum().item() for _ in range(2) for batch in loader))
"""
    assert launch(code).last == "3 4032"


def test_spawned_child_shares_tensors(launch):
    code = """
import torch, torch.multiprocessing as mp

def child(inbox, outbox):
    for _ in range(3):
        x = inbox.get()
        x += 1
        torch.cuda.synchronize()
        del x
        outbox.put(torch.cuda.get_allocator_backend())

if __name__ == "__main__":
    context = mp.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    process = context.Process(target=child, args=(inbox, outbox), daemon=True)
    process.start()
    holes = [torch.empty(8 << 20, device="cuda") for _ in range(16)][::2]  # so that the last tensor is stitched
    seen = set()
    for size in (5, 3 << 20, 40 << 20):
        x = torch.ones(size, device="cuda")
        inbox.put(x[1:])
        seen.add((outbox.get(timeout=60), x[0].item(), x[1:].min().item(), x[1:].max().item()))
    process.join()
    print(seen)
"""
    assert launch(code).last == "{('gpumem', 1.0, 2.0, 2.0)}"


def test_received_tensors_share_pages_and_close_in_any_order(launch):
    code = """
import random, torch, torch.multiprocessing as mp

def child(pipe):
    (torch.ones(9, device="cuda") == 1).all().item()
    tensors = list(enumerate(pipe.recv()))
    random.Random(0).shuffle(tensors)
    right = True
    while tensors:
        del tensors[-20:]
        right &= all((x == i).all().item() for i, x in tensors)
    pipe.send(right)
    pipe.recv()

if __name__ == "__main__":
    context = mp.get_context("spawn")
    here, there = context.Pipe()
    context.Process(target=child, args=(there,), daemon=True).start()
    there.close()
    tensors = [torch.full(((2048, 3 << 18, 5 << 20)[i % 3],), float(i), device="cuda") for i in range(120)]
    size = sum(x.nbytes for x in tensors)
    here.send(tensors)
    right = here.recv()
    free = torch.cuda.mem_get_info()[0]
    del tensors
    torch.cuda.ipc_collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    print(right, torch.cuda.mem_get_info()[0] - free > 0.9 * size)  # an import that stayed would keep its page
"""
    assert launch(code).last == "True True"


def test_sent_tensors_are_collected_before_the_cache_grows(launch):
    code = """
import torch, torch.multiprocessing as mp

def child(pipe):
    x = pipe.recv()
    pipe.send(x.max().item())
    pipe.recv()
    del x
    pipe.send("dropped")
    pipe.recv()

if __name__ == "__main__":
    context = mp.get_context("spawn")
    here, there = context.Pipe()
    context.Process(target=child, args=(there,), daemon=True).start()
    there.close()
    x = torch.ones(1 << 27, device="cuda")
    here.send(x)
    seen = here.recv()
    del x
    here.send("drop it")
    here.recv()
    x = torch.ones(1 << 27, device="cuda")
    print(seen, torch.cuda.max_memory_reserved() < 1.2 * x.nbytes)
"""
    assert launch(code).last == "1.0 True"


def test_receiver_that_is_not_on_gpumem_is_told_so(launch):
    # As in vLLM, the sender calls reduce_tensor itself, and the receiver replaces the device.
    code = """
import os, pickle, subprocess, sys, torch
from torch.multiprocessing.reductions import reduce_tensor

receiver = "import pickle, sys; f, a = pickle.load(sys.stdin.buffer); print(f(*a[:6], 0, *a[7:]).sum().item())"
x = torch.ones(7, device="cuda")
on, off = (
    subprocess.run([sys.executable, "-c", receiver], input=pickle.dumps(reduce_tensor(x)), env=os.environ | more, capture_output=True)
    for more in ({}, {"PYTHONPATH": ""})
)
print(on.stdout.decode().strip(), b"must_run_on_gpumem" in off.stderr.splitlines()[-1])
"""
    assert launch(code).last == "7.0 True"


def test_ddp_and_fsdp_under_torchrun(launch):
    code = """
import torch, torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

def train(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(4)]).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(torch.randn(64, 1024, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()

def shard(model):
    for layer in model:
        fully_shard(layer)
    return fully_shard(model)

torch.cuda.set_device(0)
dist.init_process_group("nccl")
losses = {train(wrap) for wrap in (lambda model: model, torch.nn.parallel.DistributedDataParallel, FullyShardedDataParallel, shard)}
dist.destroy_process_group()
print(torch.cuda.get_allocator_backend(), len(losses))
"""
    assert launch(code, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=1").last == "gpumem 1"


def test_late_install_is_refused(python):
    assert "already started CUDA" in python("-c", "import torch, gpumem; torch.ones(1).cuda(); gpumem.install()").stderr
