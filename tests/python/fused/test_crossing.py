"""Every operator's samples give the same under every feature, on the default chip."""

import sys

import pytest
import torch

from fused import crossing
from fused.samples import SAMPLES, group_of_one
from support import ANYPU, ROOT, run


@pytest.fixture(scope="module")
def expected():
    with group_of_one():
        return crossing.outcomes(crossing.eager, SAMPLES)


@pytest.mark.parametrize(
    ("options", "variables", "ways"),
    [
        ([], {}, ["eager", "captured", "compiled"]),
        ([], {"ASCEND_LAUNCH_BLOCKING": "1"}, ["eager", "captured"]),
        (["--sanitize"], {}, ["watched", "captured"]),
        (["--shuffle", "5"], {}, ["eager", "captured"]),
    ],
    ids=["plain", "blocking", "sanitizer", "shuffling"],
)
def test_every_sample(expected, tmp_path, options, variables, ways):
    path = tmp_path / "outcomes.pt"
    command = [sys.executable, "-m", "fused.crossing", path, *ways]
    run(ANYPU, "run", *options, *command, cwd=ROOT / "tests" / "python", **variables)
    found = torch.load(path)
    for way in ways:
        for sample, actual, wanted in zip(SAMPLES, found[way], expected, strict=True):
            assert any(tensor.any() for tensor in wanted)
            # Inductor computes the composed operators itself.
            exactly = {} if way == "compiled" else {"rtol": 0, "atol": 0}
            torch.testing.assert_close({(way, sample.name): actual}, {(way, sample.name): wanted}, **exactly)
