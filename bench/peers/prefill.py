"""Prints PyTorch's peak memory for graphs with 2 GiB of scratch and eager work that peaks at 2 GiB.

BenchmarkPrefillBesideGraphs in package capture does the same on gpumem, with sizes from the same distribution.
"""

import contextlib
import random
import sys

import torch

MIB = 1 << 20
SIZE = 2 << 30
ROUNDS = 100


def filled(size: int) -> torch.Tensor:
    return torch.ones(size, dtype=torch.uint8, device="cuda")


def prefill(sizes: random.Random) -> None:
    live: list[torch.Tensor] = []
    left = SIZE
    for _ in range(40):
        want = (SIZE // 64 + sizes.randrange(SIZE // 4)) & ~255
        while want > left:
            left += live.pop(sizes.randrange(len(live))).numel()
        live.append(filled(want))
        left -= want
    filled(left)


def main(way: str) -> None:
    """With "shared", the eager work allocates from the graph's pool, which leaves their order to the caller."""
    stream, pool, graph, sizes = torch.cuda.Stream(), torch.cuda.MemPool(), torch.cuda.CUDAGraph(), random.Random(3)
    with torch.cuda.graph(graph, pool=pool.id if way == "shared" else None, stream=stream):
        filled(SIZE)
    with torch.cuda.stream(stream):
        for _ in range(ROUNDS):
            with torch.cuda.use_mem_pool(pool) if way == "shared" else contextlib.nullcontext():
                prefill(sizes)
            graph.replay()
            stream.synchronize()
    print(f"PyTorch {torch.__version__}, {way}: {torch.cuda.max_memory_reserved() / MIB:.0f} MiB at the peak")


if __name__ == "__main__":
    if sys.argv[1:] not in (["apart"], ["shared"]):
        sys.exit("usage: prefill.py apart|shared")
    main(sys.argv[1])
