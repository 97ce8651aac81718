"""What happens to the work behind a task that failed."""

import pytest
import torch
import torch.nn.functional as F

import anypu.npu
from anypu._native import C
from support import blocked_stream, run_on

# On a GPU an invalid index ends the use of the device.
pytestmark = pytest.mark.host_only("a failed assertion ends the use of a GPU")


def failed_result(count=9000):
    return torch.ones(3, device="npu")[torch.full((count,), 7, device="npu")]


def expect_failure(match="out of bounds"):
    with pytest.raises(C.npu.DeviceFailure, match=match):
        torch.npu.synchronize()


def bad_label():
    logits = torch.randn(2, 5, 64, 64, device="npu", requires_grad=True)
    return F.cross_entropy(logits, torch.full((2, 64, 64), 10**10, device="npu"), reduction="none").mean()


def bad_bag(mode):
    table = torch.randn(10, 8, device="npu", requires_grad=True)
    return F.embedding_bag(torch.full((2, 3), 10**12, device="npu"), table, mode=mode).sum()


def bad_weighted_bag():
    weights = torch.randn(2, 3, device="npu", requires_grad=True)
    rows, table = torch.full((2, 3), 10**12, device="npu"), torch.randn(10, 8, device="npu")
    return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights).sum()


def bad_margin(loss, shape):
    return loss(torch.randn(2, 5, device="npu", requires_grad=True), torch.full(shape, 10**12, device="npu"))


def bad_token():
    table = torch.randn(10, 8, device="npu", requires_grad=True)
    return F.embedding(torch.full((6,), 10**12, device="npu"), table, scale_grad_by_freq=True).sum()


BAD_LOSSES = {
    "label": bad_label,
    "bag sum": lambda: bad_bag("sum"),
    "bag mean": lambda: bad_bag("mean"),
    "bag max": lambda: bad_bag("max"),
    "weighted bag": bad_weighted_bag,
    "margin": lambda: bad_margin(F.multi_margin_loss, (2,)),
    "margins": lambda: bad_margin(F.multilabel_margin_loss, (2, 5)),
    "likelihood": lambda: bad_margin(F.nll_loss, (2,)),
    "token": bad_token,
}


@pytest.mark.parametrize("name", BAD_LOSSES)
@pytest.mark.parametrize("seen_first", [False, True])
def test_backward_after_a_bad_index_is_an_error_and_not_a_crash(name, seen_first):
    loss = BAD_LOSSES[name]()
    if seen_first:
        expect_failure("failed on the device")
    with pytest.raises(RuntimeError, match="failed on the device"):
        loss.backward()
        torch.npu.synchronize()


@pytest.mark.parametrize("count", [3, 9000])
def test_only_work_on_the_failed_results_is_dropped(count):
    weight, other = torch.ones(count, device="npu"), torch.ones(count, device="npu")
    spoiled = failed_result(count) * 2
    weight.sub_(spoiled)
    unrelated = other + 1
    expect_failure()
    assert (weight.sum().item(), unrelated.sum().item()) == (count, 2 * count)
    for read in (spoiled.cpu, spoiled[0].item, lambda: (spoiled + 1).cpu(), spoiled.nonzero):
        with pytest.raises(C.npu.DeviceFailure, match=r"never computed, since aten::index.*out of bounds"):
            read()


def test_overwritten_and_reused_memory_is_sound_again():
    spoiled = failed_result()
    address = spoiled.data_ptr()
    expect_failure()
    spoiled[:4000] = 2
    assert spoiled[:4000].sum().item() == 8000
    with pytest.raises(RuntimeError, match="never computed"):
        spoiled[3999:4001].cpu()
    del spoiled
    fresh = [torch.empty(9000, device="npu") for _ in range(50)]
    [reused] = [tensor for tensor in fresh if tensor.data_ptr() <= address < tensor.data_ptr() + 36000]
    assert reused.index_fill_(0, torch.arange(9000, device="npu"), 1).sum().item() == 9000


def test_a_failure_follows_its_data_to_other_streams_and_devices():
    side = torch.npu.Stream()
    with blocked_stream():
        spoiled = failed_result()
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            elsewhere = (spoiled + 1).to("npu:1")
    with pytest.raises(RuntimeError, match="out of bounds"):
        elsewhere.cpu()
    with pytest.raises(RuntimeError, match="never computed"):
        elsewhere.cpu()


def test_a_replay_stops_only_what_depends_on_its_failure():
    rows, table, steps = (
        torch.tensor([7], device="npu"),
        torch.ones(3, device="npu"),
        torch.zeros((), device="npu"),
    )
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        picked = table[rows] * 2
        steps += 1
    graph.replay()
    expect_failure()
    with pytest.raises(RuntimeError, match="never computed"):
        picked.item()
    rows.zero_()
    graph.replay()
    assert (picked.item(), steps.item()) == (2, 2)


def test_training_goes_on_after_an_injected_failure():
    model = torch.nn.Linear(100, 100).npu()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.ones(100, 100, device="npu")).square().mean().backward()
        optimizer.step()

    step()
    before = model.weight.clone()
    with anypu.npu.inject_fault("launch", "addmm"):
        step()
    expect_failure("inject_fault")
    step()
    assert model.weight.isfinite().all() and not torch.equal(model.weight, before)


@pytest.mark.parametrize(
    ("ending", "status"), [("", 1), ("raise SystemExit(0)", 1), ("raise SystemExit(3)", 3)]
)
def test_an_error_that_nobody_saw_fails_the_program(ending, status):
    code = (
        f"import torch; torch.ones(3, device='npu')[torch.tensor([7], device='npu')]; print('out')\n{ending}"
    )
    result = run_on(code, status=status)
    assert "without seeing this error" in result.stderr and result.stdout == "out\n"


def test_an_error_that_nobody_saw_fails_a_forked_worker():
    code = """
        import multiprocessing, torch

        def work(row):
            torch.ones(3, device="npu")[torch.tensor([row], device="npu")]

        for row in (2, 7):
            worker = multiprocessing.get_context("fork").Process(target=work, args=[row])
            worker.start()
            worker.join(60)
            print(worker.exitcode)
    """
    assert run_on(code).stdout.split() == ["0", "1"]
