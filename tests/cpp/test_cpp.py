"""Builds the GoogleTest suite, and runs it on this run's devices."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

import gpucomm
from machine import IS_SIMULATED, on_gpus

ROOT = Path(__file__).resolve().parents[2]
# Kept between runs, so that only what has changed is compiled again.
BUILDS = ROOT / "build" / f"torch-{torch.__version__}"
SANITIZERS = "-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all"

pytestmark = pytest.mark.timeout(900)


def run(*command, **environment):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-8000:]
    return result.stdout


def build(source, name, *options):
    run("cmake", "-S", ROOT / source, "-B", BUILDS / name, *options, LD_PRELOAD="")
    run("cmake", "--build", BUILDS / name, "--parallel", str(os.cpu_count()), LD_PRELOAD="")
    return BUILDS / name


@pytest.fixture(scope="module")
def suite():
    return (
        build("tests/cpp", "tests", f"-Dgpucomm_DIR={gpucomm.cmake_prefix_path}") / "gpucomm_tests"
    )


def test_on_cpu_ranks(suite):
    assert "OK ] Cpu/" in run(suite, "--gtest_filter=Cpu/*")


@on_gpus(1)
def test_on_gpus(suite):
    report = run(suite, "--gtest_filter=Gpus/*")
    assert "OK ] Gpus/" in report
    assert not (IS_SIMULATED and "SKIPPED" in report)


def test_a_program_links_no_python(suite):
    libraries = [line.split()[0] for line in run("ldd", suite).splitlines()]
    assert "libgpucomm.so" in libraries
    assert not [name for name in libraries if "python" in name]


@on_gpus(5)
@pytest.mark.simulator  # only distinct GPUs run on the worker threads
def test_a_cmake_install_under_the_sanitizers():
    libtorch = f"-DCMAKE_PREFIX_PATH={Path(torch.__file__).parent}"
    core = build("comm_cpp", "core", libtorch, SANITIZERS, "-DCMAKE_BUILD_TYPE=None")
    run("cmake", "--install", core, "--prefix", BUILDS / "installed")
    tests = build(
        "tests/cpp", "sanitized", f"-DCMAKE_PREFIX_PATH={BUILDS / 'installed'}", SANITIZERS
    )
    # libtorch and the core leave their singletons to the end of the process.
    report = run(tests / "gpucomm_tests", ASAN_OPTIONS="detect_leaks=0:verify_asan_link_order=0")
    assert "OK ] Gpus/" in report
