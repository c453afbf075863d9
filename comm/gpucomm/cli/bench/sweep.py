"""Runs the cases, prints each row as it finishes, and saves whatever has finished."""

import argparse
import importlib
import sys
import time

from tqdm import tqdm

from gpucomm.cli.bench import options as flags
from gpucomm.cli.bench import plan, table
from gpucomm.cli.bench.case import Case
from gpucomm.cli.bench.measure import Method, Row, measure
from gpucomm.cli.bench.report import Report
from gpucomm.cli.values import format_size
from gpucomm.cli.versions import versions

_OVERVIEW_SECONDS = 14
_ALWAYS_RUN_BYTES = 64 << 10
# A row makes about 15 calls. The rest allows for its data, and for outgrowing the caches.
_CALLS_IN_A_SLOW_ROW = 100
_PROGRESS = "{percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt} [{elapsed}] {desc}"


def run(options: argparse.Namespace, sizes: list[int]) -> int:
    ranks, notice = plan.choose_ranks(options.ngpus, options.devices)
    is_overview = flags.is_overview(options)
    cases = plan.fitting(plan.choose_cases(options, ranks, sizes), may_drop=is_overview)
    method = Method(options.iters, options.warmup_iters, options.check, options.compare)
    report = Report(ranks, method)
    _print_preamble(report, notice)
    try:
        _run_cases(cases, report, is_overview)
        report.is_complete = True
    finally:
        if report.rows:
            _save(report, options)
            _print_footer(report, len(cases))
    return 1 if report.wrong else 0


def _run_cases(cases: list[Case], report: Report, is_overview: bool) -> None:
    is_compared = report.method.compare
    pace = _Pace(len(cases), _OVERVIEW_SECONDS * (3 if is_compared else 1))
    # disable=None shows the bar only on a terminal.
    with tqdm(cases, disable=None, leave=False, bar_format=_PROGRESS) as progress:

        def show(text: str) -> None:
            progress.write(text)
            sys.stdout.flush()

        for done, case in enumerate(progress):
            if done == 0 or case.name != cases[done - 1].name:
                title = f"{case.name}, beside {case.baseline_name}" if is_compared else case.name
                show(table.format_heading(title, is_compared))
            elif is_overview and not pace.allows(case, done, report.rows):
                show(f"# {format_size(case.size)} is left out for time; -e asks for it")
                continue
            progress.set_description_str(f"{case.name} {format_size(case.size)}")
            report.rows.append(measure(case, report.method))
            show(table.format_row(report.rows[-1]))


class _Pace:
    """Keeps an overview within its time on a slow machine, by leaving out the largest sizes."""

    def __init__(self, cases: int, seconds: float) -> None:
        self._share = seconds / cases
        self._start = time.monotonic()

    def allows(self, case: Case, done: int, rows: list[Row]) -> bool:
        if case.size <= _ALWAYS_RUN_BYTES or len(rows) < 2:
            return True
        # The time of a call is taken from the line through the last two rows.
        before, last = (min(row.latency.median, row.out_of_place.time) / 1e6 for row in rows[-2:])
        slope = max(last - before, 0) / max(rows[-1].size - rows[-2].size, 1)
        expected = _CALLS_IN_A_SLOW_ROW * (last + slope * (case.size - rows[-1].size))
        return time.monotonic() - self._start + expected < self._share * (done + 1)


def _print_preamble(report: Report, notice: str | None) -> None:
    print("#", ", ".join(f"{name} {version}" for name, version in versions().items()))
    if notice:
        print("#", notice)
    for i, name in enumerate(report.device_names()):
        print(f"#  Rank {i:2} on {report.ranks[i]}" + ("" if name == "CPU" else f" ({name})"))


def _print_footer(report: Report, planned: int) -> None:
    verdict = f"{report.wrong} {'FAILED' if report.wrong else 'OK'}"
    print("#")
    if not report.is_complete:
        print(f"# Stopped after {len(report.rows)} of {planned} rows")
    print(f"# Out of bounds values : {verdict if report.method.checks else 'not checked'}")
    print(f"# Avg bus bandwidth    : {report.average_bus_bandwidth:.4f}")


def _save(report: Report, options: argparse.Namespace) -> None:
    if options.json:
        report.write_json(options.json)
    if options.csv:
        report.write_csv(options.csv)
    if options.plot:  # matplotlib is optional
        importlib.import_module("gpucomm.cli.bench.plot").draw(report, options.plot)
