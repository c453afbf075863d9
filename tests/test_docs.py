"""The examples in the manual run as they stand."""

import re
from pathlib import Path

import pytest

from machine import on_gpus

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("where", ["here", pytest.param("gpus", marks=on_gpus(1))])
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, where):
    assert "gpucomm" in EXAMPLES[name]
    exec(compile(EXAMPLES[name], name, "exec"), {"__name__": __name__})
