"""Runs real models and single calls on gpumem and on PyTorch's three modes, and prints Markdown tables.

Each allocator has a process, and they take turns to be timed. Whole steps differ by a few percent between processes,
so one more process runs them on two allocators in turns. It needs an 80 GB GPU, transformers, torchvision and CuPy.
"""

import argparse
import contextlib
import json
import math
import os
import random
import re
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

MIB = 1 << 20
MODES = {"gpumem": "", "default": "", "expandable": "expandable_segments:True", "cudaMallocAsync": "backend:cudaMallocAsync"}
PAIRED = "paired"  # the process that has both gpumem and PyTorch's default mode
START_SECONDS, CALL_SECONDS = 240, 90  # after which a process is taken to hang

# The processes that each section needs. Steps come before sharing, since gpumem's requests do more once a tensor has been sent.
SECTIONS = {
    "steps": [PAIRED],
    "calls": [*MODES],
    "emptying": ["gpumem", "default", "expandable"],
    "captures": ["gpumem", "default", "expandable"],
    "sharing": [PAIRED, "gpumem", "default"],
    "others": ["gpumem", "default"],
    "crowded": ["gpumem", "default"],
    "models": [*MODES],
    "processes": ["gpumem"],  # and it starts those that it times
    "pool": ["gpumem", "default", "expandable"],  # cudaMallocAsync has no pools
    "batch": [*MODES],
    "spill": ["gpumem"],
    "handover": ["gpumem", "default"],  # last, since its budget lasts for the rest of the process
}

# A model, how many pairs of its passes are timed, and gpumem's limit as a multiple of live.
STEPS = [
    ("tiny-operations", 40, None),
    ("qwen-generate", 40, None),
    ("t5-small-batches", 100, None),
    ("llama-train", 11, None),
    ("llama-train", 11, 1.1),
    ("llama-finetune", 15, None),
    ("llama-finetune", 15, 1.1),
]

# The models of small tensors, which are bound by the host, and how many passes of each are timed in each of so many processes.
HOST_BOUND, PROCESSES = {"tiny-operations": 20, "qwen-generate": 15, "t5-small-batches": 20}, 4


class Timing(NamedTuple):
    """How to run and print one of the tables of calls.py."""

    title: str
    per_second: float
    digits: int
    rounds: int
    live_tensors: int = 0


TIMINGS = {
    "calls": Timing("Nanoseconds to allocate and free", 1e9, 0, 5),
    "emptying": Timing("Milliseconds a step", 1e3, 1, 2),
    "captures": Timing("Milliseconds to capture eight graphs", 1e3, 1, 3),
    "others": Timing("Microseconds a call", 1e6, 2, 3),
    "crowded": Timing("Microseconds a call, among 10,000 tensors", 1e6, 2, 2, 10_000),
}

Figures = dict[str, Any]


class Side:
    """A process that runs worker.py on one allocator."""

    def __init__(self, mode: str, folder: str, with_helper: bool, deterministic: bool = True) -> None:
        self.mode, self.folder, self.with_helper = mode, folder, with_helper
        self.deterministic = deterministic and mode != PAIRED
        self.failed = False
        self.start()

    def start(self) -> None:
        """Starts the process. Its first answer describes the machine."""
        launcher = ["-m", "gpumem"] if self.mode == "gpumem" else []
        settings = dict.fromkeys(("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), MODES.get(self.mode, ""))
        if self.deterministic:
            settings["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        command = [sys.executable, *launcher, str(Path(__file__).with_name("worker.py")), self.folder]
        self.process = subprocess.Popen(command, env=os.environ | settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.send("start", self.mode == PAIRED, self.with_helper, self.deterministic)

    def send(self, *call: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # receive reports it
            print(json.dumps(call), file=self.process.stdin, flush=True)

    def receive(self, seconds: int = CALL_SECONDS) -> Figures:
        assert self.process.stdout
        if not select.select([self.process.stdout], [], [], seconds)[0]:
            self.stop()
            figures: Figures = {"failed": f"no answer in {seconds} s"}
        else:
            figures = json.loads(self.process.stdout.readline() or '{"failed": "the process has ended"}')
        if "failed" in figures:
            self.failed = True
            print(f"{self.mode} failed: {figures['failed']}", file=sys.stderr)
        return figures

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def together(sides: Sequence[Side], *call: object) -> list[Figures]:
    for side in sides:
        side.send(*call)
    return [side.receive() for side in sides]


def reset(sides: Sequence[Side]) -> None:
    """Empties each side's cache. A process that the last row has left broken is replaced."""
    for side, figures in zip(sides, together(sides, "reset"), strict=True):
        if "failed" in figures:
            side.stop()
            side.start()
            side.receive(START_SECONDS)
            together([side], "reset")


def in_rounds(sides: Sequence[Side], rounds: int, *call: object) -> list[list[Figures]]:
    """Returns each side's results. Each round starts with another side, and a side that fails is not asked again."""
    results: list[list[Figures]] = [[] for _ in sides]
    for first in range(rounds):
        for turn in range(len(sides)):
            index = (first + turn) % len(sides)
            if not any("failed" in figures for figures in results[index]):
                results[index] += together([sides[index]], *call)
    return results


def get(figures: Figures, name: str) -> float:
    return float(figures.get(name, math.nan))


def least(values: Iterable[float]) -> float:
    return min((value for value in values if not math.isnan(value)), default=math.nan)


def row(label: str, values: Iterable[float], digits: int = 0) -> list[str]:
    return [label, *("failed" if math.isnan(value) else f"{value:,.{digits}f}" for value in values)]


def line(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(*cells: str) -> None:
    print()
    line(cells)
    line(["---"] * len(cells))


class Run:
    """The sections. Each prints a row as soon as it has it, so that a run that is cut short loses little."""

    def __init__(self, rows: str, rounds: int | None) -> None:
        self.wanted = re.compile(rows, re.IGNORECASE).search
        self.rounds = rounds

    def labels(self, sides: Sequence[Side], table: str) -> list[str]:
        reset(sides)
        return list(filter(self.wanted, together(sides[:1], "labels", table)[0].get("labels", [])))

    def steps(self, sides: Sequence[Side]) -> None:
        heading("Milliseconds a step, in one process", "gpumem", "default", "Median of paired ratios", "Their quartiles")
        for name, pairs, headroom in STEPS:
            label = f"{name}, gpumem under {headroom} times live" if headroom else name
            if not self.wanted(label):
                continue
            reset(sides)
            (times,) = together(sides, "paired_steps", name, max(2, self.rounds or pairs), headroom)
            ours, theirs = (times.get(mode, [math.nan] * 2) for mode in ("gpumem", "default"))
            low, median, high = statistics.quantiles([a / b - 1 for a, b in zip(ours, theirs, strict=True)], method="inclusive")
            line([*row(label, map(statistics.median, (ours, theirs)), 2), f"{median:+.1%}", f"{low:+.1%} to {high:+.1%}"])

    def timings(self, sides: Sequence[Side], table: str) -> None:
        timing = TIMINGS[table]
        heading(timing.title, *(side.mode for side in sides), *(f"{side.mode} / gpumem" for side in sides[1:3]))
        for label in self.labels(sides, table):
            reset(sides)
            together(sides, "crowd", timing.live_tensors)
            results = in_rounds(sides, self.rounds or timing.rounds, "time_row", table, label)
            fastest = [timing.per_second * least(get(figures, "seconds") for figures in each) for each in results]
            line([*row(label, fastest, timing.digits), *(f"{peer / fastest[0]:.2f}x" for peer in fastest[1:3])])

    def sharing(self, sides: Sequence[Side]) -> None:
        """The process that has both allocators sends to each of the others."""
        labels = {"Sending": "sending", "Opening": "opening", "Opening, copying and closing": "receiving"}
        if not any(map(self.wanted, labels)):
            return
        reset(sides)
        sender, *receivers = sides
        results: list[list[Figures]] = [[] for _ in receivers]
        for _ in range(self.rounds or 3):
            for receiver, each in zip(receivers, results, strict=True):
                (sent,) = together([sender], "send", receiver.mode)
                if "failed" not in sent:
                    each.append(sent | together([receiver], "receive", sent["shares"])[0])
        heading("Milliseconds for each of 170 shared tensors", "gpumem", "default", "default / gpumem")
        for label, name in labels.items():
            ours, theirs = (1000 * least(get(figures, name) for figures in each) for each in results)
            line([*row(label, [ours, theirs], 3), f"{theirs / ours:.2f}x"])

    def handover(self, sides: Sequence[Side]) -> None:
        results = []
        for side, limit in ((sides[0], 30 << 30), (sides[0], None), (sides[1], None)):
            reset(sides)
            results += together([side], "hand_over", limit)
        limited, ours, theirs = results
        heading("Milliseconds, with 16 GiB live", "`sleep`, `wake`", "`.cpu()`, `.cuda()`", "Their ratio", "`sleep`, `wake` under 30 GiB")
        for label in () if "failed" in ours else ours:
            mine, peer, tight = (1000 * get(figures, label) for figures in (ours, theirs, limited))
            line([*row(label, [mine, peer], 1), f"{peer / mine:.2f}x", f"{tight:,.1f}" if label in limited else ""])

    def spill(self, sides: Sequence[Side]) -> None:
        heading("A step over the limit", "With room, ms", "The first", "The slowest later one", "MiB missing", "On the host", "Bits")
        for name in self.labels(sides, "spill"):
            reset(sides)
            (roomy,) = together(sides, "spilled_steps", name, None)
            live, ms = get(roomy, "live"), get(roomy, "later")
            for percent in () if "failed" in roomy else (2, 10):
                reset(sides)
                limit = int(live / (1 + percent / 100))
                (tight,) = together(sides, "spilled_steps", name, limit)
                ratios = (f"{get(tight, step) / ms:.2f}x" for step in ("first", "later"))
                sizes = row("", [(live - limit) / MIB, get(tight, "peak_host") / MIB])[1:]
                bits = "the same" if tight.get("digest") == roomy["digest"] else "different"
                line([*row(f"{name}, {percent}% over", [ms], 1), *ratios, *sizes, bits])

    def models(self, sides: Sequence[Side]) -> None:
        times, sizes = [], []
        heading("MiB of waste", "Live", *MODES, "Results that differ from the default's")
        for name in self.labels(sides, "models"):
            reset(sides)
            together(sides, "build", name)
            results = in_rounds(sides, self.rounds or 8, "measure")
            last = [each[-1] for each in results]
            live = get(last[1], "live")  # one yardstick for all: what was asked of PyTorch's default mode
            waste = [(get(figures, "reserved") - live) / MIB for figures in last]
            differing = [mode for mode, figures in zip(MODES, last, strict=True) if figures.get("digest", mode) != last[1].get("digest")]
            line([*row(name, [live / MIB, *waste]), ", ".join(differing) or "none"])
            sizes.append([live / MIB, *waste, least(waste[1:])])
            fastest = [least(get(figures, "ms") for figures in each) for each in results]
            against = (fastest[1], least(fastest[1:]))
            times.append([*row(name, fastest, 2), *(f"{fastest[0] / peer - 1:+.1%}" for peer in against)])
        if sizes:
            *totals, best = map(sum, zip(*sizes, strict=True))
            line([*row(f"total of all {len(sizes)}", totals), ""])
            print(f"\nThe best of PyTorch's modes on each model wastes {best:,.0f} MiB in all.")
        heading("Milliseconds a step, in separate processes", *MODES, "Against the default", "Against the best")
        for cells in times:
            line(cells)

    def processes(self, sides: Sequence[Side]) -> None:
        """One process can be several percent slower than the next on the same allocator, so this compares several of each."""
        modes = ("gpumem", "default")
        every = [Side(mode, sides[0].folder, False, deterministic=False) for mode in modes * PROCESSES]
        for side in every:
            side.receive(START_SECONDS)
        random.Random(0).shuffle(every)
        heading(f"Milliseconds a step, in {PROCESSES} processes each", *modes, "Ratio of their medians")
        for name in filter(self.wanted, HOST_BOUND):
            reset(every)
            together(every, "build", name)
            fastest: dict[str, list[float]] = {mode: [] for mode in modes}
            for side, each in zip(every, in_rounds(every, self.rounds or HOST_BOUND[name], "measure"), strict=True):
                fastest[side.mode].append(least(get(figures, "ms") for figures in each))
            ours, theirs = map(statistics.median, fastest.values())
            line([name, *(", ".join(row("", sorted(each), 1)[1:]) for each in fastest.values()), f"{ours / theirs - 1:+.1%}"])
        for side in every:
            sides[0].failed |= side.failed
            side.stop()

    def pool(self, sides: Sequence[Side]) -> None:
        heading("MiB in a pool of 23 graphs", "Live", *(side.mode for side in sides), "gpumem / live")
        for order in filter(self.wanted, ("rising", "falling", "shuffled")):
            reset(sides)
            results = together(sides, "graph_pool", order)
            live, reserved = get(results[1], "live") / MIB, [get(figures, "reserved") / MIB for figures in results]
            line([*row(order, [live, *reserved]), f"{reserved[0] / live:.3f}x"])

    def batch(self, sides: Sequence[Side]) -> None:
        if not self.wanted(label := "The largest batch"):
            return
        results = []
        for pair in (sides[:2], sides[2:]):  # all four would not fit
            reset(sides)
            results += together(pair, "largest_batch", 24 << 30)
        heading("Under 24 GiB", *MODES)
        line(row(label, [get(figures, "batch") for figures in results]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rows", default="", metavar="PATTERN", help="only the rows in whose label this regular expression is found")
    parser.add_argument(
        "--rounds", type=int, choices=range(1, 1001), metavar="N", help="how often to time each row; tables differ by default"
    )
    arguments = parser.parse_args()
    run = Run(arguments.rows, arguments.rounds)
    sections = [name for name in SECTIONS if name in arguments.sections]
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        sides = {mode: Side(mode, folder, "calls" in sections) for mode in {mode for name in sections for mode in SECTIONS[name]}}
        machines = {mode: side.receive(START_SECONDS) for mode, side in sides.items()}
        started = {mode for mode, machine in machines.items() if "failed" not in machine}
        for machine in [machines[mode] for mode in started][:1]:
            print(
                f"{machine['device']}, PyTorch {machine['PyTorch']}. Steps in one process are medians, and other times the fastest round."
            )
        for name in sections:
            print(f"{name}, at {time.monotonic() - start:.0f} s", file=sys.stderr)
            if not started.issuperset(SECTIONS[name]):
                print(f"{name} is left out, since a process that it needs did not start", file=sys.stderr)
                continue
            needed = [sides[mode] for mode in SECTIONS[name]]
            if name in TIMINGS:
                run.timings(needed, name)
            else:
                getattr(run, name)(needed)
            together(needed, "reset")  # so that their memory is not in the next section's way
        for side in sides.values():
            side.process.communicate()
    if any(side.failed for side in sides.values()):
        sys.exit("some measurements failed")


if __name__ == "__main__":
    main()
