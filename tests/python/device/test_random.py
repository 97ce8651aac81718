import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from support import blocked_stream


def draw():
    x = torch.ones(9000, device="npu")
    return [torch.randn_like(x), F.dropout(x), torch.randperm(50, device="npu"), x.multinomial(5)]


def test_numbers_depend_on_the_seed_and_not_on_timing():
    torch.manual_seed(5)
    with blocked_stream():
        queued = draw()
        torch.npu.manual_seed(6)
        other = draw()
    torch.npu.manual_seed(5)
    assert_close(draw(), queued, rtol=0, atol=0)
    assert not any(torch.equal(a, b) for a, b in zip(queued, other, strict=True))


def test_the_cpu_generator_is_left_alone():
    before = torch.get_rng_state()
    draw()
    assert torch.equal(torch.get_rng_state(), before)


def test_state_is_a_seed_and_an_offset():
    torch.npu.manual_seed(2**40 + 1)
    torch.rand(3, device="npu")
    state = torch.npu.get_rng_state()
    assert state.view(torch.int64).tolist() == [2**40 + 1, 4]
    expected = draw()
    torch.npu.set_rng_state(state)
    assert_close(draw(), expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="16 bytes"):
        torch.npu.set_rng_state(torch.get_rng_state())


@pytest.mark.host_only("a GPU draws other numbers")
def test_a_stored_state_keeps_giving_the_same_numbers():
    torch.npu.set_rng_state(torch.tensor([1234, 8]).view(torch.uint8))
    assert torch.randint(1000, (6,), device="npu").tolist() == [810, 742, 550, 553, 724, 490]


def test_generators_are_separate():
    generator = torch.Generator("npu").manual_seed(0)
    before = torch.npu.get_rng_state_all()
    own = torch.rand(9, device="npu", generator=generator)
    assert_close(torch.npu.get_rng_state_all(), before)
    assert_close(torch.rand(9, device="npu:1").cpu(), own.cpu())
    assert [g.get_offset() for g in torch.npu.default_generators] == [0, 4, 0, 0]


def test_successive_launches_are_independent():
    samples = torch.stack([torch.randn(2000, device="npu") for _ in range(200)]).cpu()
    assert abs(samples.mean()) < 0.01 and abs(samples.std() - 1) < 0.01
    assert (torch.corrcoef(samples) - torch.eye(200)).abs().max() < 0.12


def test_dropout_keeps_the_mean_and_masks_the_gradient():
    x = torch.ones(100000, device="npu", requires_grad=True)
    y = F.dropout(x, 0.25)
    y.sum().backward()
    assert abs((y == 0).float().mean().item() - 0.25) < 0.01
    assert_close(y.unique().cpu(), torch.tensor([0, 4 / 3]))
    assert_close(x.grad, y)
