"""Every interface beside its peer, on inputs that nothing was tuned on, with the worst ratios.

python tests/simulator/run.py --devices 8 bench/everything.py [PART...]
"""

import argparse
import statistics

import torch

from measure import print_header, print_row, standing
from wide import Row, calls, growth, programs, steps

PARTS = {
    "calls": calls.rows,
    "steps": steps.rows,
    "start": programs.start_up,
    "cli": programs.command_line,
    "cpp": programs.libtorch,
    "distributed": programs.processes,
}


def print_rows(rows: list[Row]) -> None:
    print_header("Case", "Peer, ms", "gpucomm, ms", "Gain", "Figure")
    for row in rows:
        print_row(
            row.case, f"{row.peer_ms:.3g}", f"{row.own_ms:.3g}", f"{row.gain:.2f}x", row.label
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = [*PARTS, "growth"]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(names)}")
    parser.add_argument("--worst", type=int, default=5, help="how many ratios to list at the end")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"PART is {min(unknown)!r}, but must be one of {names}")
    gpus = torch.cuda.device_count()
    if gpus == 0:
        parser.error("there is no GPU; run this on the simulator")
    rank_lists = [[rank % gpus for rank in range(count)] for count in (3, 5)]
    torch.set_num_threads(1)  # waking threads for small kernels would only add noise
    print(f"torch {torch.__version__}; {standing()}.\n")

    found: dict[str, list[Row]] = {}
    for part in options.parts or names:
        if part == "growth":
            growth.print_table(rank_lists[0])
        else:
            found[part] = [row for ranks in rank_lists for row in PARTS[part](ranks)]
            print_rows(found[part])
        print()
    print_header("Part", "Cases", "Slower than the peer", "Least gain", "Median", "Most")
    for part, rows in found.items():
        gains = [row.gain for row in rows]
        spread = (f"{pick(gains):.2f}x" for pick in (min, statistics.median, max))
        print_row(part, str(len(gains)), str(sum(round(gain, 2) < 1 for gain in gains)), *spread)
    print("\nThe worst ratios:\n")
    everything = (row for rows in found.values() for row in rows)
    print_rows(sorted(everything, key=lambda row: row.gain)[: options.worst])


if __name__ == "__main__":
    main()
