import re
from pathlib import Path

import pytest
import torch

from machine import IS_SIMULATED, on_gpus, run_python

pytest.importorskip("sklearn")
pytest.importorskip("tqdm")
EXAMPLE = Path(__file__).parents[1] / "examples" / "digits.py"


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=on_gpus(1))], ids=["cpu", "all_gpus"])
def test_digits_reaches_its_accuracy_and_says_where(gpus):
    if IS_SIMULATED and not gpus:
        pytest.skip("simulated GPUs cannot be hidden")
    program = f"""
        import runpy
        runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
    """
    printed = run_python(program, **({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}))
    assert (f"{torch.cuda.device_count()} GPU" if gpus else "two CPU ranks") in printed
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 95
