"""Draws the charts of docs/performance.md from its tables. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
BLUE, GREY = "#2a6fb0", "#555555"


def table_under(heading: str) -> list[dict[str, str]]:
    section = (DOCS / "performance.md").read_text().partition(f"## {heading}\n")[2]
    lines = re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines()
    titles, _, *rows = (
        [cell.strip(" ").replace("`", "") for cell in line.split("|")[1:-1]] for line in lines
    )
    return [dict(zip(titles, row, strict=True)) for row in rows]


def draw_steps() -> None:
    rows = table_under("Training and generation")[::-1]
    figure, axes = plt.subplots(figsize=(7, 2.6), layout="constrained")
    names = [row["Workload"] for row in rows]
    axes.bar_label(
        axes.barh(names, [float(row["Time"]) for row in rows], 0.6, color=BLUE),
        fmt="%.2f",
        padding=-30,
        color="white",
    )
    axes.axvline(1, color=GREY, linewidth=1)
    axes.set_xlabel("Time on npu over time on the CPU (lower is better)")
    figure.savefig(DOCS / "steps.svg", metadata={"Date": None})


def draw_collectives() -> None:
    rows, sizes = table_under("Collectives"), ["4 B", "64 KiB", "1 MiB", "64 MiB"]
    figure, panels = plt.subplots(1, 2, figsize=(7, 3), layout="constrained", sharey=True)
    for axes, comparison in zip(panels, ["shm and Gloo", "Engine and Open MPI"], strict=True):
        chosen = [row for row in rows if (row["Comparison"], row["Ranks"]) == (comparison, "2")]
        for row, marker in zip(chosen, "os^D", strict=True):
            axes.semilogy(sizes, [float(row[size]) for size in sizes], marker=marker, label=row["Operation"])
        axes.axhline(1, color=GREY, linewidth=1)
        axes.set_title(f"{comparison}, 2 ranks", fontsize=10)
        axes.yaxis.set_major_formatter("{x:g}")
    panels[0].set_ylabel("Times faster than the peer")
    panels[1].legend(frameon=False, fontsize=9)
    figure.savefig(DOCS / "collectives.svg", metadata={"Date": None})


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "anypu"})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    draw_steps()
    draw_collectives()
