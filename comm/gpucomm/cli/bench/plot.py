"""Time and bus bandwidth against size, with a pair of panels for each collective."""

import collections
import itertools
import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from gpucomm.cli.bench.measure import Row
from gpucomm.cli.bench.report import Report
from gpucomm.cli.values import format_size

_PAIRS_ACROSS = 2


def draw(report: Report, path: Path) -> None:
    groups = [list(rows) for _, rows in itertools.groupby(report.rows, lambda row: row.collective)]
    across = min(len(groups), _PAIRS_ACROSS)
    down = math.ceil(len(groups) / across)
    figure = Figure(figsize=(9 * across, 3.2 * down + 0.4), layout="constrained")
    counts = collections.Counter(report.device_names())
    figure.suptitle(", ".join(f"{count} rank(s) on {name}" for name, count in counts.items()))
    panels = figure.subplots(down, 2 * across, squeeze=False).reshape(-1, 2)
    for rows, (time, bandwidth) in zip(groups, panels, strict=False):
        _draw_collective(rows, time, bandwidth)
    for unused in panels[len(groups) :].flat:
        unused.remove()
    figure.savefig(path, dpi=110)


def _draw_collective(rows: list[Row], time: Axes, bandwidth: Axes) -> None:
    series = [list(run) for _, run in itertools.groupby(rows, _variant)]
    for number, run in enumerate(series):
        # Only what tells the series apart goes into their labels.
        detail = "".join(
            f", {word}"
            for i, word in enumerate(_variant(run[0]))
            if any(_variant(row)[i] != word for row in rows)
        )
        sizes = [row.size for row in run]
        their_color = f"C{number}" if series[1:] else "dimgray"
        for axes, figure in ((time, "time"), (bandwidth, "bus_bw")):
            ours = [getattr(row.out_of_place, figure) for row in run]
            axes.plot(sizes, ours, "o-", color=f"C{number}", markersize=4, label=f"gpucomm{detail}")
            if run[0].torch:
                theirs = [getattr(row.torch, figure) for row in run]
                label = f"{run[0].torch.name}{detail}"
                axes.plot(sizes, theirs, "x--", color=their_color, linewidth=1, label=label)
    ticks = _size_ticks([row.size for row in rows])
    for axes, label in ((time, "Pipelined time (µs)"), (bandwidth, "Bus bandwidth (GB/s)")):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(format_size, ticks))
        axes.set(title=rows[0].collective, xlabel="Size", ylabel=label)
        axes.grid(alpha=0.3)
    time.set_yscale("log")
    time.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if _decades(time) < 2 else (1,)))
    time.yaxis.set_major_formatter("{x:,.10g}")
    time.yaxis.set_minor_formatter(NullFormatter())
    bandwidth.set_ylim(bottom=0)
    time.legend(fontsize="x-small" if series[2:] else "small", ncols=1 + len(series) // 6)


def _size_ticks(sizes: list[int]) -> list[int]:
    """Few enough powers of two for their labels to fit."""
    least, most = round(math.log2(min(sizes))), round(math.log2(max(sizes)))
    if least == most:
        return sorted({min(sizes), max(sizes)})
    return [1 << power for power in range(least, most + 1, math.ceil((most - least) / 4))]


def _decades(axes: Axes) -> float:
    low, high = axes.get_ylim()
    return math.log10(high / low)


def _variant(row: Row) -> tuple[str, str, str]:
    return row.type, row.redop, f"root {row.root}"
