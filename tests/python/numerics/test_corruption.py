import logging
import random

import pytest
import torch
from torch import nn

import torch_npu
from anypu import GradientMonitor, check_matmul
from anypu.npu import inject_fault
from support import ANYPU, ROOT, blocked_stream, run
from torch_npu import _numerics

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def flipped(c, index, bit):
    copy = c.clone()
    width = 8 * c.itemsize
    copy.view(torch.int32 if width == 32 else torch.int16)[index] ^= (1 << bit) * (
        -1 if bit == width - 1 else 1
    )
    return copy


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_flip_that_the_vendor_finds_is_found(dtype):
    a, b = torch.randn(24, 40, dtype=dtype).npu(), torch.randn(40, 32, dtype=dtype).npu()
    c, found = a @ b, [0, 0]
    assert check_matmul(a, b, c).ok and not torch_npu.matmul_checksum(a, b, c)
    for bit in range(8 * c.itemsize):
        for row, column in [(0, 0), (7, 31), (23, 5), (11, 12)]:
            bad = flipped(c, (row, column), bit)
            check, vendor = check_matmul(a, b, bad), bool(torch_npu.matmul_checksum(a, b, bad))
            assert set(check.rows.tolist()) <= {row} and set(check.columns.tolist()) <= {column}
            assert not vendor or (not check.ok and torch.equal(bad, c))
            found = [found[0] + vendor, found[1] + (not check.ok)]
    assert 0 < found[0] < found[1]


def test_clean_products_raise_no_alarm():
    pick = random.Random(0).choice
    shapes = [(), (1,), (3,), (2, 1)]
    for _ in range(300):
        m, k, n = (pick([0, 1, 2, 7, 33, 130]) for _ in range(3))
        dtype, make = pick(DTYPES), pick([torch.randn, torch.rand, torch.ones])
        a = (make(*pick(shapes), m, k) * pick([1e-22, 1e-3, 0.1, 300])).to(dtype)
        b = (make(*pick(shapes), n, k) * pick([1e-22, 0.7, 300])).to(dtype).mT
        assert check_matmul(a, b, a @ b).ok, (a.shape, b.shape, dtype)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 99])
def test_a_fault_in_a_batch_is_located(value):
    a, b = torch.randn(2, 1, 5, 8), torch.randn(3, 8, 6)
    c = a @ b
    c[1, 2, 3, 4] = value
    check = check_matmul(a, b, c)
    assert (check.rows.tolist(), check.columns.tolist()) == ([[1, 2, 3]], [[1, 2, 4]])


def test_vectors_reduced_precision_and_bad_arguments():
    a, b = torch.randn(50, 60), torch.randn(60, 70)
    assert check_matmul(a[0], b, a[0] @ b).ok and check_matmul(a, a[0], a @ a[0]).ok
    coarse = a.bfloat16().float() @ b.bfloat16().float()
    assert check_matmul(a, b, coarse, "bfloat16").ok and not check_matmul(a, b, coarse).ok
    assert check_matmul(a, b, a.bfloat16() @ b.bfloat16()).ok
    a[0, 0] = float("nan")
    assert check_matmul(a, b, a @ b).ok and check_matmul(a, b, a @ b).unchecked == 71
    with pytest.raises(ValueError):
        check_matmul(a, b, a)
    with pytest.raises(TypeError):
        check_matmul(a.double(), b, coarse)
    with pytest.raises(TypeError, match="ERR00001"):
        torch_npu.matmul_checksum(a, b, coarse)


@pytest.mark.parametrize("size", [4, 300])
def test_a_flip_hits_the_chosen_launch_element_and_device(size):
    x = torch.ones(size, size, device="npu:1")
    with inject_fault("bit_flip", torch.ops.aten.mm, device=1, after=1, bit=31, element=size + 2) as fault:
        results = [x.to(0) @ x.to(0), x @ x, (x + 0) @ x, x @ x]
    assert fault.fired == 1
    assert [(result < 0).nonzero().tolist() for result in results] == [[], [], [[1, 2]], []]


def test_failures_leave_the_device_usable():
    x = torch.ones(3, device="npu")
    with inject_fault("allocation"), pytest.raises(torch.OutOfMemoryError):
        x.clone()
    with inject_fault("launch", "add_"):
        x.add_(1)
    with pytest.raises(RuntimeError, match="inject_fault"):
        torch.npu.synchronize()
    assert x.add_(1).tolist() == [2] * 3
    for arguments in [("melt",), ("launch", "linear"), ("launch", "no_such"), ("allocation", "mm")]:
        with pytest.raises(ValueError):
            inject_fault(*arguments)


def train(model, scales):
    for scale in scales:
        (model(torch.randn(4, 8, device=model.weight.device)).sum() * scale).backward()


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_three_spaced_anomalies_make_an_alarm(device, caplog):
    model, now = nn.Linear(8, 8, device=device), [0]
    monitor = GradientMonitor(model, clock=lambda: now[0])
    with caplog.at_level(logging.INFO, "torch_npu.silent_check"):
        for now[0] in [0, 10, 300, 600]:
            train(model, [1] * 11 + [1e6])
            monitor.flush()
    monitor.close()
    assert [[anomaly.time for anomaly in alarm] for alarm in monitor.alarms] == [[0, 300, 600]]
    assert [record.message[:6] for record in caplog.records] == ["[Event"] * 3 + ["[Warni"]


def test_an_alarm_starts_a_period_of_checked_products(caplog):
    model, now = nn.Linear(8, 8, bias=False, device="npu"), [0]
    monitor = GradientMonitor(model, clock=lambda: now[0], strikes_num=1, with_checksum=True)
    train(model, [float("nan")])
    monitor.flush()
    with inject_fault("bit_flip", "mm"):
        train(model, [1, 1])
    now[0] = 300
    monitor.flush()
    assert "1 of 2 checked matrix products" in caplog.text
    monitor.close()


def test_the_monitor_never_waits_for_the_device():
    model = nn.Linear(8, 8, device="npu")
    monitor = GradientMonitor(model)
    with blocked_stream():
        train(model, [1] * 11 + [1e6])
    assert not monitor.anomalies
    monitor.close()
    assert len(monitor.anomalies) == 1


def test_the_monitor_says_when_it_is_off_and_refuses_bad_settings():
    with pytest.warns(UserWarning):
        GradientMonitor(nn.Linear(2, 2).half())
    with pytest.raises(ValueError):
        GradientMonitor(nn.Linear(2, 2), cooldown=0)


@pytest.mark.parametrize("variable", ["NPU_ASD_ENABLE=2", "NPU_ASD_CONFIG=enable:true, strikes_num:1"])
def test_the_variables_monitor_the_first_model(variable, monkeypatch, caplog):
    monkeypatch.setenv(*variable.split("="))
    _numerics.monitor_if_asked()
    if "ENABLE" in variable:
        with pytest.raises(RuntimeError):
            train(nn.Linear(8, 8), [float("inf")])
    else:
        train(nn.Linear(8, 8), [float("inf")])
    assert "[Rank 0]: Silent data corruption" in caplog.text


def test_the_example_names_the_corrupted_rank():
    assert (
        "Suspect ranks: [1]" in run(ANYPU, "run", "--nproc", 2, ROOT / "examples/find_faulty_rank.py").stdout
    )
