import re
import sys
from pathlib import Path

import pytest
import torch

from support import ANYPU, ROOT, run, run_on


def run_cases(name, *options):
    cases = [sys.executable, "-m", "pytest", "--noconftest", "-q", Path(__file__).with_name(name)]
    assert " passed" in run(ANYPU, "run", *options, *cases, cwd=ROOT).stdout


@pytest.mark.parametrize("chip", ["Ascend910B3", "Ascend950"])
def test_each_rule_on_the_chip(chip):
    allowed = ["--allow", "CPU_fallback: digamma", "--allow", "cpu-fallback:logaddexp2"]
    run_cases("card_cases.py", "--chip", chip, "--strict", *allowed)


@pytest.mark.parametrize("chip", ["A2", "A3", "950", "310P"])
def test_what_the_kernels_refuse(chip):
    run_cases("operator_cases.py", "--chip", chip, "--fail-on", "refused")


def test_what_is_slow_or_differs():
    run_cases("slow_cases.py", "--fail-on", "slow,differs")


def test_the_vendors_switch_forbids_fallbacks_and_otherwise_they_warn_once():
    code = """
        import os, warnings, torch
        warnings.simplefilter("always")
        x = torch.ones(2).npu()
        try:
            torch.eye(2).to_sparse_csr().npu().sum(1, keepdim=True)
        except RuntimeError as error:
            print(error)
        x.var(correction=0.5), print("started"), x.fmax(x), x.fmax(x)
    """
    warned = run_on(code).stderr
    assert warned.count("'aten::fmax' is not currently supported") == 1 == warned.count("fall back to CPU")
    failed = run_on(code, TORCH_NPU_FALLBACK_CPU_DISABLE="1", status=1)
    assert "started" in failed.stdout and "CPU fallback is disabled" in failed.stderr
    assert "_sparse_csr_sum" in failed.stdout


def test_the_generic_chip_has_no_restrictions():
    x = torch.ones(2, 3, 4, 5, device="npu").double().contiguous(memory_format=torch.channels_last)
    assert x.dtype == torch.float64 and x.stride(1) == 1
    assert x.to(torch.float8_e4m3fnuz).float().sum().item() == 120


def test_the_demo_passes_under_strict_and_the_sanitizer():
    demo = [ROOT / "examples" / "train_transformer.py", "--steps", "3"]
    output = run(ANYPU, "run", "--strict", "--fail-on", "refused", "--sanitize", *demo).stdout
    first, mean = map(float, re.search(r"loss: (\S+) -> (\S+)", output).groups())
    assert 0 < mean < first < 10
