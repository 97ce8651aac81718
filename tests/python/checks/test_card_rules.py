import re
import sys
from pathlib import Path

import pytest
import torch

from support import ANYPU, ROOT, run


@pytest.mark.parametrize("chip", ["Ascend910B3", "Ascend950"])
def test_each_rule_on_the_chip(chip):
    cases = [sys.executable, "-m", "pytest", "--noconftest", "-q", Path(__file__).with_name("card_cases.py")]
    options = [
        "--chip",
        chip,
        "--strict",
        "--allow",
        "CPU_fallback: digamma",
        "--allow",
        "cpu-fallback:logaddexp2",
    ]
    assert " passed" in run(ANYPU, "run", *options, *cases, cwd=ROOT).stdout


def test_the_generic_chip_has_no_restrictions():
    x = torch.ones(2, 3, 4, 5, device="npu").double().contiguous(memory_format=torch.channels_last)
    assert x.dtype == torch.float64 and x.stride(1) == 1
    assert x.to(torch.float8_e4m3fnuz).float().sum().item() == 120


def test_the_demo_passes_under_strict_and_the_sanitizer():
    demo = [ROOT / "examples" / "train_transformer.py", "--steps", "3"]
    output = run(ANYPU, "run", "--strict", "--sanitize", *demo).stdout
    first, mean = map(float, re.search(r"loss: (\S+) -> (\S+)", output).groups())
    assert 0 < mean < first < 10
