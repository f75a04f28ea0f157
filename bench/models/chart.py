"""Draws each model's waste and step time on each allocator, from the Markdown tables that compare.py prints.

It needs matplotlib and no GPU. docs/models.svg is this chart of the tables in docs/performance.md.
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

WASTE, TIME = "MiB of waste", "Milliseconds a step, in separate processes"  # the first cell of each table

# Each allocator's column, with its name in the legend and its colour. Colour-blind readers can tell these colours apart.
ALLOCATORS = {
    "gpumem": ("gpumem", "#0072b2"),
    "default": ("PyTorch default", "#8c8c8c"),
    "expandable": ("PyTorch expandable_segments", "#e69f00"),
    "cudaMallocAsync": ("PyTorch cudaMallocAsync", "#cc79a7"),
}
BAR = 0.21  # a bar's thickness, where each model has a height of 1

Table = dict[str, dict[str, float]]  # by model, then by column


def read_table(markdown: str, title: str) -> Table:
    """Returns the models' rows of the table whose first cell is title. A failed measurement is NaN."""
    _, found, rest = f"\n{markdown}".partition(f"\n| {title} |")
    if not found:
        sys.exit(f"there is no table of {title!r}: run compare.py with the section `models`")
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in rest.partition("\n\n")[0].splitlines())
    return {
        model: {
            column: float(cell.replace(",", "").replace("failed", "nan"))
            for column, cell in zip(head, cells, strict=True)
            if column in ("Live", *ALLOCATORS)
        }
        for model, *cells in rows
        if not model.startswith("total")
    }


def draw_bars(axes: Axes, table: Table, show: Callable[[float], str]) -> None:
    """Draws a bar from zero for each model and allocator, with its value at its end."""
    for slot, (column, (name, colour)) in enumerate(ALLOCATORS.items()):
        values = [row[column] for row in table.values()]
        places = [model + BAR * (slot - (len(ALLOCATORS) - 1) / 2) for model in range(len(table))]
        bars = axes.barh(places, [0 if math.isnan(value) else value for value in values], BAR, color=colour, label=name)
        labels = ["failed" if math.isnan(value) else show(value) for value in values]
        axes.bar_label(bars, labels, padding=3, fontsize=8, fontweight="bold" if column == "gpumem" else "normal")
    for model in range(0, len(table), 2):
        axes.axhspan(model - 0.5, model + 0.5, color="#f3f3f3", zorder=0)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.margins(x=0.14)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.tick_params(left=False)


def percent(value: float) -> str:
    return f"{value:+.0f}%" if round(value) else "0%"


def draw(waste: Table, times: Table) -> Figure:
    slower = {model: {column: 100 * (ms / times[model]["default"] - 1) for column, ms in times[model].items()} for model in waste}
    # An opaque background keeps the chart readable on a dark page.
    figure = Figure(figsize=(9.5, 1.5 + 0.6 * len(waste)), facecolor="white", layout=ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.1))
    left, right = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)

    draw_bars(left, waste, "{:,.0f}".format)
    left.set_title("Wasted memory (less is better)", fontweight="bold")
    left.set_xlabel("MiB: peak reserved minus peak live")
    left.xaxis.set_major_formatter("{x:,.0f}")
    left.set_yticks(range(len(waste)), [f"{model}\n{row['Live']:,.0f} MiB live" for model, row in waste.items()])

    draw_bars(right, slower, percent)
    right.set_title("Step time (less is better)", fontweight="bold")
    right.set_xlabel(
        "Change from PyTorch's default.\nEach allocator ran in its own process, and\nprocesses alone differ by several percent."
    )
    right.xaxis.set_major_formatter(lambda value, _: f"{value:+g}%" if value else "0%")
    right.set_yticks([])

    for axes in (left, right):
        axes.set_ylim(len(waste) - 0.5, -0.5)
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=len(ALLOCATORS), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="a Markdown file: compare.py's output, or docs/performance.md")
    parser.add_argument("chart", type=Path, help="the .svg or .png file to write")
    arguments = parser.parse_args()
    markdown = arguments.tables.read_text(encoding="utf-8")
    figure = draw(read_table(markdown, WASTE), read_table(markdown, TIME))
    matplotlib.rcParams["svg.hashsalt"] = "gpumem"  # with no date either, the same tables give the same file
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
