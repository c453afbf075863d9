"""The rows as text. The first 13 columns are nccl-tests', and every other line starts with #."""

from collections.abc import Sequence

from gpucomm.cli.bench.measure import Row, Throughput

_THROUGHPUT = [
    ("time", "(us)", 8),
    ("algbw", "(GB/s)", 7),
    ("busbw", "(GB/s)", 7),
    ("#wrong", "", 6),
]
# Each group's title, and the name, the unit and the width of each of its columns.
_GROUPS = [
    ("", [("size", "(B)", 12), ("count", "(elements)", 11), ("type", "", 8)]),
    ("", [("redop", "", 5), ("root", "", 4)]),
    ("out-of-place", _THROUGHPUT),
    ("in-place", _THROUGHPUT),
    ("latency", [("median", "(us)", 8), ("p99", "(us)", 8)]),
    ("", [("transport", "", 10)]),
    ("PyTorch", [("time", "(us)", 8), ("ratio", "", 6)]),
]


def format_heading(title: str, is_compared: bool) -> str:
    groups = _GROUPS if is_compared else _GROUPS[:-1]
    columns = [column for _, group in groups for column in group]
    lines = [
        " ".join(name.center(sum(c[2] + 1 for c in group) - 1) for name, group in groups),
        _align([name for name, _, _ in columns]),
        _align([unit for _, unit, _ in columns]),
    ]
    return "\n".join(["#", f"# {title}", *(f"#{line[1:]}".rstrip() for line in lines)])


def format_row(row: Row) -> str:
    cells = [row.size, row.count, row.type, row.redop, row.root]
    cells += [*_throughput_cells(row.out_of_place), *_throughput_cells(row.in_place)]
    cells += [_time(row.latency.median), _time(row.latency.p99), row.transport]
    if row.torch:
        cells += [_time(row.torch.time), f"{row.torch.ratio:.2f}"]
    return _align(cells)


def _throughput_cells(part: Throughput | None) -> list[object]:
    if part is None:
        return ["N/A"] * len(_THROUGHPUT)
    wrong = "N/A" if part.nwrong is None else part.nwrong
    return [_time(part.time), f"{part.alg_bw:.2f}", f"{part.bus_bw:.2f}", wrong]


def _time(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 100 else 1 if microseconds < 10_000 else 0}f}"


def _align(cells: Sequence[object]) -> str:
    widths = [width for _, group in _GROUPS for _, _, width in group]
    return " ".join(map(str.rjust, map(str, cells), widths))
