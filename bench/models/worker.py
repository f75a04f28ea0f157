"""One allocator's side of the benchmark. It reads a call of a Worker's method from each line, and writes the result."""

import contextlib
import gc
import hashlib
import json
import os
import pickle
import random
import statistics
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import calls
import cupy
import gpumem
import helper
import torch
import workloads
from torch.multiprocessing.reductions import reduce_tensor

Figures = dict[str, Any]

WARM_PAIRS = 2
SHARED_LENGTHS = [2048 if i % 5 == 0 else 3 << 18 for i in range(170)]  # a norm of 8 KiB, then four matrices of 3 MiB


class Worker:
    def __init__(self) -> None:
        self.run_pass: workloads.Pass = list
        self.digest = hashlib.sha256()
        self.held: list[object] = []
        self.allocators: dict[str, int] = {}  # their addresses, in the process that has two

    def start(self, paired: bool, with_helper: bool, deterministic: bool) -> Figures:
        if paired:
            pytorchs = helper.load().current_allocator()
            gpumem.install()
            self.allocators = {"gpumem": helper.load().current_allocator(), "default": pytorchs}
        else:
            torch.use_deterministic_algorithms(deterministic)
            torch.utils.deterministic.fill_uninitialized_memory = False
            if with_helper:
                with contextlib.suppress(Exception):  # the rows that need it will report the failure
                    helper.load()
        torch.cuda.init()
        gc.freeze()  # so that the collection in each reset skips the imported modules
        return {"PyTorch": torch.__version__, "device": torch.cuda.get_device_name()}

    @contextlib.contextmanager
    def using(self, mode: str) -> Iterator[None]:
        helper.load().use_allocator(self.allocators[mode])
        try:
            yield
        finally:
            helper.load().use_allocator(self.allocators["gpumem"])

    def reset(self) -> Figures:
        self.run_pass, self.digest, self.held = list, hashlib.sha256(), []
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.synchronize()
        cupy.get_default_memory_pool().free_all_blocks()
        gpumem.trim() if calls.on_gpumem() else torch.cuda.empty_cache()
        if self.allocators:
            gpumem.set_limit(None)
            with self.using("default"):
                torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.manual_seed(0)
        return {}

    def build(self, name: str) -> Figures:
        self.run_pass = workloads.ALL[name]()
        return self.measure()

    def measure(self) -> Figures:
        """Runs a pass. The peaks and the digest cover all since the reset."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        results = self.run_pass()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        for result in results:
            self.digest.update(result.cpu().flatten().view(torch.uint8).numpy().tobytes())
        stats = torch.cuda.memory_stats()
        return {
            "ms": 1000 * seconds / len(results),
            "digest": self.digest.hexdigest(),
            "live": stats["requested_bytes.all.peak"],
            "reserved": stats["reserved_bytes.all.peak"],
        }

    def labels(self, table: str) -> Figures:
        tables: dict[str, Iterable[str]] = {"models": workloads.ALL, "spill": workloads.ONE_STEP, **calls.TABLES}
        return {"labels": list(tables[table])}

    def crowd(self, count: int) -> Figures:
        self.held = calls.crowd(count)
        return {}

    def time_row(self, table: str, label: str) -> Figures:
        return {"seconds": calls.TABLES[table][label]()}

    def paired_steps(self, name: str, pairs: int, headroom: float | None) -> Figures:
        """Runs one model's passes on the two allocators in turns. With a headroom, gpumem alone is limited to that multiple of live."""
        if headroom:
            live = self.build(name)["live"]
            live = max(live, self.measure()["live"])  # the first pass has no optimizer's state yet
            self.reset()
            gpumem.set_limit(int(headroom * live))
        self.build(name)
        order, stream = random.Random(0), torch.cuda.current_stream()
        times: dict[str, list[float]] = {mode: [] for mode in self.allocators}
        for _ in range(WARM_PAIRS + pairs):
            for mode in order.sample(list(times), len(times)):
                with self.using(mode):
                    start = time.perf_counter()
                    steps = len(self.run_pass())
                    stream.synchronize()  # a wait for the device would call gpumem in PyTorch's turn too
                    times[mode].append(1000 * (time.perf_counter() - start) / steps)
        with self.using("default"):
            if not torch.cuda.memory_reserved():
                raise RuntimeError("PyTorch's allocator served nothing in its turns")
        return {mode: each[WARM_PAIRS:] for mode, each in times.items()}

    def send(self, mode: str) -> Figures:
        """Shares a model's weights, one tensor at a time, as a trainer does with an inference engine."""
        with self.using(mode):
            self.held = []
            torch.cuda.ipc_collect()
            weights = [torch.full((length,), float(i), device="cuda") for i, length in enumerate(SHARED_LENGTHS)]
            self.held = [weights]
            torch.cuda.synchronize()
            start = time.perf_counter()
            shares = [reduce_tensor(weight) for weight in weights]
            seconds = time.perf_counter() - start
        return {"shares": pickle.dumps(shares).hex(), "sending": seconds / len(shares)}

    def receive(self, pickled: str) -> Figures:
        shares = pickle.loads(bytes.fromhex(pickled))
        own = [torch.full((length,), -1.0, device="cuda") for length in SHARED_LENGTHS]
        torch.cuda.synchronize()
        start = time.perf_counter()
        opened = [rebuild(*arguments) for rebuild, arguments in shares]
        middle = time.perf_counter()
        for i, tensor in enumerate(own):
            tensor.copy_(opened[i])
        opened.clear()
        torch.cuda.synchronize()
        end = time.perf_counter()
        if wrong := [i for i, tensor in enumerate(own) if not (tensor == i).all()]:
            raise RuntimeError(f"tensors {wrong} arrived with wrong values")
        return {"opening": (middle - start) / len(own), "receiving": (end - start) / len(own)}

    def hand_over(self, limit: int | None) -> Figures:
        """Leaves the GPU and comes back three times, in a training job with 16 GiB live. It times the steps in between too."""
        if calls.on_gpumem():
            gpumem.set_limit(limit)
        step, tensors = workloads.job_of_16_gib()
        times: dict[str, list[float]] = {
            "before": [calls.once(step) for _ in range(7)][2:],
            "away": [],
            "back": [],
            "first": [],
            "later": [],
        }
        for _ in range(3):
            by_hand = calls.off_and_on(tensors())
            for name, ours in (("away", gpumem.sleep), ("back", gpumem.wake)):
                times[name].append(calls.once(ours if calls.on_gpumem() else by_hand.__next__))
            times["first"].append(calls.once(step))
            times["later"] += [calls.once(step) for _ in range(3)]
        live = torch.cuda.memory_allocated()
        host, device = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True), torch.empty(1 << 30, dtype=torch.uint8, device="cuda")

        def budgeted_step() -> None:
            with gpumem.budget() if calls.on_gpumem() else contextlib.nullcontext():
                step()

        return {
            "Leaving, the first time": times["away"][0],
            "Leaving, later": max(times["away"][1:]),
            "Coming back, the first time": times["back"][0],
            "Coming back, later": max(times["back"][1:]),
            "As many bytes at the rate of a pinned copy": min(calls.once(lambda: device.copy_(host)) for _ in range(3))
            * live
            / host.numel(),
            "A step before": statistics.median(times["before"]),
            "The first step after coming back": statistics.median(times["first"]),
            "The next three": statistics.median(times["later"]),
        } | ({} if limit else {"A step in `gpumem.budget()`": calls.once(budgeted_step)})

    def spilled_steps(self, name: str, limit: int | None) -> Figures:
        """Runs six steps. Under a limit, the first that is timed is the first that spills."""
        gpumem.set_limit(limit)
        gpumem.set_spill(16 << 30)
        try:
            self.run_pass = workloads.ONE_STEP[name]()
            steps = [self.measure() | gpumem.memory() | {"live": torch.cuda.max_memory_allocated()} for _ in range(6)]
        finally:
            gpumem.set_limit(None)
            gpumem.set_spill(None)
        first, *later = (step["ms"] for step in steps if step["peak_host"] or not limit)
        return steps[-1] | {"first": first, "later": max(later) if limit else statistics.median(later)}

    def graph_pool(self, order: str) -> Figures:
        counts = sorted(workloads.GRAPH_TOKENS, reverse=order == "falling")
        if order == "shuffled":
            random.Random(0).shuffle(counts)
        graphs = workloads.Graphs(counts)
        outside_pool = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        graphs.capture()
        return {
            "live": torch.cuda.memory_stats()["requested_bytes.all.peak"] - outside_pool,
            "reserved": sum(segment["total_size"] for segment in calls.segments_of(graphs.pool)),
        }

    def largest_batch(self, limit: int) -> Figures:
        """Searches by halves for the largest batch with which a Llama trains on varied lengths."""
        model = workloads.llama()
        fits, fails, batch = 0, 128, 1
        step = workloads.trainer(model, lambda length: workloads.language_loss(model, workloads.tokens(batch, length)))
        step(8)  # which makes the optimizer's state
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        while fails - fits > 1:
            batch = (fits + fails) // 2
            model.zero_grad()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            try:
                for length in workloads.varied(4, 128, 256):
                    step(length)
                trained = torch.cuda.max_memory_reserved() <= limit  # cudaMallocAsync's fraction bounds only what is live
            except torch.OutOfMemoryError:
                trained = False
            fits, fails = (batch, fails) if trained else (fits, batch)
        torch.cuda.set_per_process_memory_fraction(1.0)
        return {"batch": fits}


def main() -> None:
    worker, answers = Worker(), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not be taken for an answer
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            figures = getattr(worker, method)(*arguments)
        except Exception:  # one failure should cost no other figure
            traceback.print_exc()
            figures = {"failed": line[:100].strip()}
        print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    main()
