"""The CPU's own loops, and the staging of pageable memory."""

import math
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpucomm
from machine import CPU, IS_SIMULATED, cudasim, gpu, on_gpus, run_python

MIB = 1 << 20


@given(
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    # Within a vector, past one thread's share, and large enough to bypass the cache.
    numel=st.sampled_from([7, 1000, 70_001, 700_003]),
    offset=st.sampled_from([0, 1]),
)
def test_sums_are_rounded_once_at_any_size_and_alignment(dtype, numel, offset):
    terms = [torch.randn(numel + offset).to(dtype)[offset:] for _ in range(3)]
    wide = [term.to(torch.promote_types(dtype, torch.float32)) for term in terms]
    expected = (wide[0] + wide[1] + wide[2]).to(dtype)
    memory = torch.zeros(3, -(numel + 2) // 64 * -64, dtype=dtype)
    out = gpucomm.all_reduce(terms, out=list(memory[:, offset : offset + numel]))
    assert all(torch.equal(total, expected) for total in out)
    assert not memory[:, offset + numel :].any()
    assert torch.equal(gpucomm.broadcast(expected, [CPU] * 4)[-1], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float_is_added_as_pytorch_adds_it(dtype):
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    for other in (
        every.roll(1),
        every[torch.randperm(len(every))],
        torch.full_like(every, math.inf),
    ):
        torch.testing.assert_close(
            gpucomm.reduce_add([every, other]), every + other, rtol=0, atol=0, equal_nan=True
        )


def test_the_loops_for_processors_without_avx2():
    program = """
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.int64):
            a, b = torch.randint(-9, 9, (2, 3_000_001)).to(dtype)
            results = dict(sum=a + b, prod=a * b, min=a.minimum(b), max=a.maximum(b))
            for op, expected in results.items():
                assert torch.equal(gpucomm.all_reduce([a, b], op)[1], expected), (dtype, op)
        print(torch.backends.cpu.get_cpu_capability())
    """
    assert run_python(program, ATEN_CPU_CAPABILITY="default") in ("DEFAULT", "NO AVX")


@on_gpus(1)
def test_staging_memory_is_bounded():
    program = f"""
        source = torch.ones(300 * {MIB}, dtype=torch.uint8)
        source[:: {MIB}] = torch.arange(300) % 251
        (piece,) = gpucomm.scatter(source, [0])
        extra_on_gpu = torch.cuda.max_memory_reserved() - source.nbytes
        assert torch.equal(gpucomm.gather([piece], 0, None), source)
        print(torch.cuda.host_memory_stats()["allocated_bytes.peak"], extra_on_gpu)
    """
    pinned, on_gpu = map(int, run_python(program).split())
    assert 0 < pinned <= 64 * MIB
    assert on_gpu <= 260 * MIB


@on_gpus(1)
@pytest.mark.simulator
def test_only_the_start_of_an_upload_runs_ahead_in_spare_memory():
    with cudasim.watch() as report:
        gpucomm.scatter(torch.zeros(264 * MIB, dtype=torch.uint8), [0])
    assert (report.bytes_local, report.races) == (256 * MIB, [])


@on_gpus(4)
@pytest.mark.simulator
def test_small_transfers_need_no_events():
    ranks, source = [gpu(i) for i in range(4)], torch.arange(64.0)
    with cudasim.watch() as report:
        assert torch.equal(gpucomm.gather(gpucomm.scatter(source, ranks), 0, None), source)
        gpucomm.broadcast(source, ranks)
    assert (report.copies, report.event_calls, report.host_waits, report.races) == (12, 0, 4, [])


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 15 << 30, reason="needs 16 GiB"
)
@pytest.mark.parametrize(
    "ranks", [[CPU] * 2, pytest.param([gpu(0), gpu(1)], marks=on_gpus(2))], ids=["cpu", "gpus"]
)
def test_more_than_two_to_the_31_elements(ranks):
    if IS_SIMULATED and os.environ["CUDASIM_P2P"] == "0":
        pytest.skip("takes the same path as with peer access")
    numel = (1 << 31) + 128
    tensors = [torch.zeros(numel, dtype=torch.uint8, device=rank) for rank in ranks]
    tensors[0][-1], tensors[1][-1] = 1, 2
    gpucomm.all_reduce(tensors, out=tensors)
    assert [tensor[-2:].tolist() for tensor in tensors] == [[0, 3]] * 2
    # The second piece starts past 2**31.
    tensors[1][-1] = 7
    gpucomm.all_gather_into_tensor([tensors[0][:-2], tensors[1][-2:]], out=tensors)
    assert [tensor[-2:].tolist() for tensor in tensors] == [[0, 7]] * 2
    del tensors[1]
    assert gpucomm.gather(tensors, 0, None)[-2:].tolist() == [0, 7]
    del tensors
    torch.cuda.empty_cache()
