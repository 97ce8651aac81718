"""Every operator's samples give the same under every feature, on the default chip."""

import sys

import pytest
import torch

from fused import crossing
from fused.samples import group_of_one
from support import ANYPU, ROOT, run


@pytest.mark.parametrize(
    ("series", "options", "variables", "ways"),
    [
        ("A2", [], {}, ["eager", "captured", "compiled"]),
        ("A2", [], {"ASCEND_LAUNCH_BLOCKING": "1"}, ["eager", "captured"]),
        ("A2", ["--sanitize"], {}, ["watched", "captured"]),
        ("A2", ["--shuffle", "5"], {}, ["eager", "captured"]),
        ("950", ["--chip", "950", "--sanitize"], {}, ["watched", "captured"]),
        ("generic", ["--chip", "generic", "--sanitize"], {}, ["watched", "captured", "compiled"]),
    ],
    ids=["plain", "blocking", "sanitizer", "shuffling", "950", "generic"],
)
def test_every_sample(tmp_path, series, options, variables, ways):
    samples = crossing.samples_for(series)
    with group_of_one():
        expected = crossing.outcomes(crossing.eager, samples)
    path = tmp_path / "outcomes.pt"
    command = [sys.executable, "-m", "fused.crossing", path, series, *ways]
    run(ANYPU, "run", *options, *command, cwd=ROOT / "tests" / "python", **variables)
    found = torch.load(path)
    for way in ways:
        for sample, actual, wanted in zip(samples, found[way], expected, strict=True):
            assert any(tensor.any() for tensor in wanted), sample.name
            # A trace may take PyTorch's operators apart.
            exactly = {} if way == "compiled" else {"rtol": 0, "atol": 0}
            torch.testing.assert_close({(way, sample.name): actual}, {(way, sample.name): wanted}, **exactly)
