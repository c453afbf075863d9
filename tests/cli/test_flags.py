"""What people type gives the clean form's result, or one line that says what is wrong."""

import subprocess
import sys
from argparse import ArgumentTypeError

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucomm.cli import values
from gpucomm.cli.bench import options, sweep
from gpucomm.cli.main import build_parser


def parse(*arguments):
    return build_parser().parse_args(["bench", *arguments])


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8", 8),
        ("8B", 8),
        ("1k", 1024),
        (" 1 KB ", 1024),
        ("1\N{NO-BREAK SPACE}kib", 1024),
        ("64M", 64 << 20),
        (".5m", 512 << 10),
        ("1GiB", 1 << 30),
        ("1.5 G", 3 << 29),
        ("512 bytes", 512),
    ],
)
def test_sizes(text, size):
    assert values.size(text) == size


@pytest.mark.parametrize(
    "text", ["", "0", "-1", "0.1", "k", "1x", "1,5M", "1 2", "1e3", "9" * 5000]
)
def test_not_sizes(text):
    with pytest.raises(ArgumentTypeError, match="must be a size"):
        values.size(text)


@given(st.integers(1, 1 << 49))
def test_a_printed_size_reads_back(size):
    assert values.size(values.format_size(size)) == pytest.approx(size, rel=1e-3)


@given(st.sets(st.integers(0, 30), min_size=1))
def test_ranges_hold_their_numbers(numbers):
    spans = [span.split("-") for span in values.format_ranges(sorted(numbers)).split(",")]
    assert {n for span in spans for n in range(int(span[0]), int(span[-1]) + 1)} == numbers
    assert len(spans) == sum(number - 1 not in numbers for number in numbers)


def test_other_spellings():
    typed = parse("AllReduce", "all-gather,alltoall_perf", "-d", "torch.Float16, BF16", "-o", "AVG")
    assert typed.collectives == [["all_reduce"], ["all_gather_into_tensor", "all_to_all_single"]]
    assert (typed.datatype, typed.op) == (["float16", "bfloat16"], ["mean"])


def test_the_long_names_of_nccl_tests():
    short = "-b 8 -e 1M -f 4 -g 2 -n 5 -w 0 -d half -o max -r 1 -c 2"
    long = (
        "--minbytes 8 --maxbytes 1M --stepfactor 4 --ngpus 2 --iters 5 --warmup_iters 0 "
        "--datatype half --op max --root 1 --check 2"
    )
    assert parse(*short.split()) == parse(*long.split()) != parse()


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("-b 8 -e 100", [8, 16, 32, 64]),
        ("-b 1k -e 1M -f 32", [1 << 10, 1 << 15, 1 << 20]),
        ("-b 10 -e 30 -i 10", [10, 20, 30]),
        ("-b 1 -e 4 -f 1.1", [1, 2, 3, 4]),
        ("-b 1G", [1 << 30]),
        ("-e 64", [64]),
    ],
)
def test_sweeps(flags, sizes):
    assert options.sizes(parse(*flags.split())) == sizes


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bnech", "invalid choice: 'bnech'"),
        ("bench --fast", "unrecognized arguments: --fast"),
        ("bench all_reduse", "did you mean all_reduce?"),
        ("bench -d text", "'text' must be one of float32"),
        ("bench -b lots", "'lots' must be a size"),
        ("bench -b 2M -e 1M", "-b is 2 MiB, but must not exceed -e, which is 1 MiB"),
        ("bench -f 1", "'1' must be a number above 1"),
        ("bench -f nan", "'nan' must be a number above 1"),
        ("bench -f 2 -i 1k", "give only one"),
        ("bench -i 1", "over 10,000 sizes"),
        ("bench -i 4k -d all -o all", "over 20,000 rows"),
        ("bench -n 0", "'0' must be a whole number from 1"),
        ("bench -g 2 --devices cpu", "give only one"),
        ("bench --devices cpu,gpu", "--devices is 'gpu'"),
        ("bench --devices cpu,100", "--devices has cuda:100"),
        ("bench --devices meta", "--devices has meta"),
        ("bench --devices cpu,cpu -r 2", "-r is 2, but must be below the 2 ranks"),
        ("bench reduce -o max", "-o is max, but reduce_add can only sum"),
        ("bench all_reduce -o avg -d int8", "a mean needs a floating-point type"),
        ("bench step -d int64", "data_parallel needs a floating-point type"),
        ("bench gather -b 1M -e 900T", "is free; choose smaller sizes"),
        ("bench --json missing/a.json", "cannot write 'missing/a.json': No such file"),
        ("bench --csv .", "cannot write '.': Is a directory"),
        ("bench --json a --csv ./a", "must name different files"),
        ("bench --plot a.bmp", "'a.bmp' must end in .png"),
        ("topo --json missing/a.json", "cannot write"),
    ],
)
def test_refusals(command, monkeypatch, tmp_path, line, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sweep, "measure", lambda *_: pytest.fail("work has started"))
    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert list(tmp_path.iterdir()) == []


def test_a_refusal_leaves_an_earlier_file_as_it_was(command, tmp_path):
    (path := tmp_path / "results.json").write_text("earlier")
    assert command("bench -b 2 -e 1 --json", path).status == 2
    assert path.read_text() == "earlier"


def test_a_plot_without_matplotlib(command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in command("bench --plot", tmp_path / "a.png").err


@pytest.mark.parametrize("line", ["", "--help", "--version", "bench --help", "bench -b 2 -e 1"])
def test_help_and_slips_load_no_torch(line):
    python = [sys.executable, "-X", "importtime", "-m", "gpucomm"]
    result = subprocess.run([*python, *line.split()], capture_output=True, text=True)
    assert result.returncode == (2 if "-b" in line else 0)
    assert "argparse" in result.stderr
    assert "torch" not in result.stderr
