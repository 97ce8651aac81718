"""Run by test_sanitizer.py, in a process that has the sanitizer on."""

import math
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from checks.corpus import PROGRAMS
from conformance.test_random_programs import (
    test_random_programs_match_the_cpu as test_random_programs_match_the_cpu,
)
from support import blocked_stream


@pytest.fixture(autouse=True)
def _drained():
    yield
    for index in range(torch.npu.device_count()):
        torch.npu.synchronize(index)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_race_is_found_and_its_twin_is_clean(name):
    program, expected = PROGRAMS[name]
    assert math.isfinite(program(fixed=True))
    with pytest.raises(RuntimeError, match="Stream race") as caught:
        program(fixed=False)
    assert re.search(expected, str(caught.value), re.DOTALL)
    assert re.search(
        r"Earlier: .*corpus.py:\d+.*allocated at \S*corpus.py:\d+.*Fix: ", str(caught.value), re.DOTALL
    )


def test_fresh_memory_is_poisoned():
    torch.ones(9000, device="npu")
    x = torch.empty(9000, device="npu")
    x[:5] = 1
    assert x.isnan().sum().item() == 8995
    assert torch.empty(3, dtype=torch.int64, device="npu").tolist() == [-1] * 3


def test_numpy_sees_poison_until_a_download_is_waited_for():
    pinned = torch.zeros(4, 4).pin_memory()
    pinned[:, 1].copy_(torch.ones(4, device="npu"), non_blocking=True)
    # Only a wait that the program asks for counts, however long ago the copy finished.
    torch.npu.empty_cache()
    assert str(pinned.numpy()[0].tolist()) == "[0.0, nan, 0.0, 0.0]"
    torch.npu.synchronize()
    assert pinned.numpy().sum() == 4


def test_one_stream_may_reuse_a_pinned_buffer_without_the_host_waiting():
    pinned = torch.ones(9000).pin_memory()
    with blocked_stream():
        x = pinned.npu(non_blocking=True)
        for _ in range(3):
            x = pinned.copy_(x * 2, non_blocking=True).npu(non_blocking=True)
    assert x.sum().item() == pinned.sum().item() == 8 * 9000


def test_checkpointing_and_a_pinned_loader_are_clean():
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1)).npu()
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.randn(64, 8), 8, num_workers=1, pin_memory=True):
        checkpoint(model, batch.npu(non_blocking=True), use_reentrant=False).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert all(weight.isfinite().all() for weight in model.parameters())
