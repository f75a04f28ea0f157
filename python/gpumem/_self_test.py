"""The script by which `gpumem doctor` tries PyTorch on gpumem, on the current GPU. It takes about 100 MiB."""

import sys

import torch

import gpumem

_ELEMENTS = 8 << 20


def _require(holds: object, failure: str) -> None:
    if not holds:
        sys.exit(failure)


def _use_tensors() -> None:
    _require(torch.cuda.get_allocator_backend() == "gpumem", "PyTorch's allocator is not gpumem")
    values = torch.ones(_ELEMENTS, dtype=torch.int32, device="cuda")
    _require(gpumem.memory()["live"] >= values.nbytes, "gpumem does not count a tensor")

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # also the warm-up that a capture needs
        result = values * 2 + 1
    side.synchronize()
    _require((result == 3).all(), "a side stream gave wrong values")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = values * 2 + 1
    values.fill_(2)
    graph.replay()
    _require((result == 5).all(), "a graph gave wrong values")

    values.fill_(3)
    gpumem.sleep()
    gpumem.wake()
    graph.replay()
    _require((result == 7).all(), "a graph gave wrong values after a sleep")


def main() -> None:
    _use_tensors()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    _require(torch.cuda.memory_reserved() < _ELEMENTS * 4, "freed tensors stay reserved after empty_cache")
    print("passed: tensors, a side stream, a graph, sleep and wake, empty_cache")


if __name__ == "__main__":
    main()
