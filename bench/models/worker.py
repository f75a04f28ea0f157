"""One allocator's side of the benchmark. It reads a call of a Worker's method from each line, and writes the result."""

import ctypes
import gc
import hashlib
import json
import random
import subprocess
import sys
import tempfile
import time
import timeit
import traceback
from pathlib import Path

import cupy
import torch
import workloads
from gpumem import _build

Figures = dict[str, float | str]


class Worker:
    def __init__(self) -> None:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
        self.run_pass: workloads.Pass = list
        self.digest = hashlib.sha256()
        self.pairs: ctypes.CDLL | None = None

    def reset(self) -> Figures:
        self.run_pass, self.digest = list, hashlib.sha256()
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.manual_seed(0)
        return {"PyTorch": torch.__version__, "device": torch.cuda.get_device_name()}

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

    def build_pairs(self) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            command = _build.command(Path(__file__).with_name("pairs.cpp"), torch)
            subprocess.run([*command, "-o", f"{folder}/pairs.so"], check=True)
            self.pairs = ctypes.CDLL(f"{folder}/pairs.so")
        self.pairs.pair_nanoseconds.restype = ctypes.c_double
        return {}

    def calls(self) -> Figures:
        assert self.pairs
        device, count = torch.device("cuda", 0), 20_000
        return {
            "From C++, 1 live block": self.pairs.pair_nanoseconds(1),
            "From C++, 1,000 live blocks": self.pairs.pair_nanoseconds(1000),
            "`torch.empty`": timeit.timeit(lambda: torch.empty(1024, device=device), number=count) * 1e9 / count,
            "`cupy.empty`, against CuPy's pool": timeit.timeit(lambda: cupy.empty(1024), number=count) * 1e9 / count,
        }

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
            "reserved": sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(graphs.pool)),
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
    worker, answers, sys.stdout = Worker(), sys.stdout, sys.stderr
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            figures = getattr(worker, method)(*arguments)
        except Exception:  # one failure should cost no other figure
            traceback.print_exc()
            figures = {"failed": method}
        print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    main()
