"""Runs real models on gpumem and on PyTorch's three modes, and prints Markdown tables.

Each allocator has a process, and they take turns to be timed. It needs an 80 GB GPU, transformers, torchvision and CuPy.
"""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

MIB = 1 << 20
MODELS = ("gpt2-train", "llama-finetune", "llama-generate", "resnet-multiscale", "bert-streams", "graphs")
SECTIONS = (*MODELS, "calls", "pool", "batch")
MODES = {"gpumem": "", "default": "", "expandable": "expandable_segments:True", "cudaMallocAsync": "backend:cudaMallocAsync"}

Figures = dict[str, Any]


class Side:
    """A process that runs worker.py on one allocator."""

    def __init__(self, mode: str) -> None:
        launcher = ["-m", "gpumem"] if mode == "gpumem" else []
        settings = {"PYTORCH_ALLOC_CONF": MODES[mode], "PYTORCH_CUDA_ALLOC_CONF": MODES[mode], "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        command = [sys.executable, *launcher, str(Path(__file__).with_name("worker.py"))]
        self.process = subprocess.Popen(command, env=os.environ | settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.failed = False

    def send(self, *call: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # receive reports it
            print(json.dumps(call), file=self.process.stdin, flush=True)

    def receive(self) -> Figures:
        assert self.process.stdout
        figures: Figures = json.loads(self.process.stdout.readline() or '{"failed": "ended"}')
        self.failed |= "failed" in figures
        return figures


def together(sides: Sequence[Side], *call: object) -> list[Figures]:
    for side in sides:
        side.send(*call)
    return [side.receive() for side in sides]


def in_rounds(sides: Sequence[Side], rounds: int, method: str) -> list[list[Figures]]:
    """Returns each side's results. Each round starts with another side."""
    results: list[list[Figures]] = [[] for _ in sides]
    for first in range(rounds):
        for turn in range(len(sides)):
            index = (first + turn) % len(sides)
            results[index] += together([sides[index]], method)
    return results


def get(figures: Figures, name: str) -> float:
    return float(figures.get(name, math.nan))


def least(values: Iterable[float]) -> float:
    return min((value for value in values if not math.isnan(value)), default=math.nan)


def row(label: str, values: Iterable[float], digits: int = 0) -> list[str]:
    return [label, *("failed" if math.isnan(value) else f"{value:,.{digits}f}" for value in values)]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print("", *(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]), sep="\n", flush=True)


def models(sides: Sequence[Side], names: Sequence[str], rounds: int) -> None:
    memory, times, sums = [], [], [0.0, 0.0]
    for name in names:
        together(sides, "reset")
        together(sides, "build", name)
        results = in_rounds(sides, rounds, "measure")
        last = [each[-1] for each in results]
        live = get(last[1], "live")  # one yardstick for all: what was asked of PyTorch's default mode
        waste = [(get(figures, "reserved") - live) / MIB for figures in last]
        differing = [mode for mode, figures in zip(MODES, last, strict=True) if figures.get("digest", mode) != last[1].get("digest")]
        memory.append([*row(name, [live / MIB, *waste]), ", ".join(differing) or "none"])
        sums = [sums[0] + waste[0], sums[1] + least(waste[1:])]
        fastest = [least(get(figures, "ms") for figures in each) for each in results]
        times.append([*row(name, fastest, 2), f"{fastest[0] / least(fastest[1:]) - 1:+.1%}"])
        print(*memory[-1], *times[-1][1:], sep=" | ", file=sys.stderr)
    table(["MiB of waste", "Live", *MODES, "Results that differ from the default's"], memory)
    print(f"\nIn all, gpumem wastes {sums[0]:,.0f} MiB, and the best of the others on each model {sums[1]:,.0f}.")
    table(["Milliseconds a step", *MODES, "Against the best"], times)


def calls(sides: Sequence[Side], rounds: int) -> None:
    together(sides, "reset")
    together(sides, "build_pairs")
    results = in_rounds(sides, rounds, "calls")
    fastest = {name: [least(get(figures, name) for figures in each) for each in results] for name in results[0][0]}
    rows = [[*row(name, each), f"{least(each[1:]) / each[0]:.2f}x"] for name, each in fastest.items()]
    table(["Nanoseconds to allocate and free", *MODES, "Best / gpumem"], rows)


def pool(sides: Sequence[Side]) -> None:
    rows = []
    for order in ("rising", "falling", "shuffled"):
        together(sides, "reset")
        results = together(sides[:3], "graph_pool", order)  # cudaMallocAsync has no pools
        live, reserved = get(results[1], "live") / MIB, [get(figures, "reserved") / MIB for figures in results]
        rows.append([*row(order, [live, *reserved]), f"{reserved[0] / live:.3f}x"])
    table(["MiB in a pool of 23 graphs", "Live", *list(MODES)[:3], "gpumem / live"], rows)


def batch(sides: Sequence[Side]) -> None:
    results = []
    for pair in (sides[:2], sides[2:]):  # all four would not fit
        together(sides, "reset")
        results += together(pair, "largest_batch", 24 << 30)
    table(["Under 24 GiB", *MODES], [row("The largest batch", [get(figures, "batch") for figures in results])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=8, metavar="N", help="each time is the fastest of so many")
    arguments = parser.parse_args()
    sides = [Side(mode) for mode in MODES]
    machine = together(sides, "reset")[0]
    if "failed" in machine:
        sys.exit("gpumem's side did not start")
    print(f"{machine['device']}, PyTorch {machine['PyTorch']}. Each time is the fastest of {arguments.rounds} rounds.")
    if "calls" in arguments.sections:
        calls(sides, arguments.rounds)
    models(sides, [name for name in MODELS if name in arguments.sections], arguments.rounds)
    for name, section in {"pool": pool, "batch": batch}.items():
        if name in arguments.sections:
            section(sides)
    for side in sides:
        side.process.communicate()
    if any(side.failed for side in sides):
        sys.exit("some measurements failed")


if __name__ == "__main__":
    main()
