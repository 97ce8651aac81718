"""Valid calls give the CPU's results, however their plan is made."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from support import blocked_stream, busy, since


@pytest.mark.host_only("the GPU's kernel has other statistics")
@pytest.mark.parametrize("is_busy", [True, False])
def test_per_channel_observers_start_from_the_data(is_busy):
    from torch.ao.quantization import default_fused_per_channel_wt_fake_quant as make

    weight = torch.randn(8 + is_busy, 16)
    there = weight.npu()
    for observer in [make().npu() for _ in range(3)]:
        litter = [torch.full((8,), -77.0, device="npu") for _ in range(20)]
        del litter
        with busy(seconds=0.1 * is_busy):
            result = observer(there)
        assert_close(result.cpu(), make()(weight))


def test_assigning_a_number_through_a_mask_and_an_index():
    labels = torch.tensor([0, -1, 2, -1, 3, -1], device="npu")
    valid = labels >= 0
    columns, targets = labels[valid], torch.zeros(6, 4, device="npu")
    with busy():
        targets[valid, columns] = 1
    assert targets.nonzero().tolist() == [[0, 0], [2, 2], [4, 3]]


@pytest.mark.host_only("it differs between PyTorch's CPU and GPU kernels")
@pytest.mark.parametrize("total", [None, 7])
def test_padded_to_jagged(total):
    padded, offsets = torch.randn(3, 5, 2), torch.tensor([0, 2, 3, 7])
    pack = torch.ops.aten._padded_dense_to_jagged_forward
    there = padded.npu(), [offsets.npu()]
    with busy():
        result = pack(*there, total)
    assert_close(result.cpu(), pack(padded, [offsets], total))


@pytest.mark.host_only("it differs between PyTorch's CPU and GPU kernels")
def test_a_call_that_no_made_up_values_satisfy_waits_and_runs():
    table, indices, offsets = torch.randn(9, 4), torch.arange(7), torch.tensor([0, 3, 7])
    sampled = torch.rand(5, 7) + 1
    there = [tensor.npu() for tensor in (table, indices, offsets, sampled)]
    with busy():
        bags = F.embedding_bag(there[1], there[0], there[2], include_last_offset=True)
        scattered = torch.zeros(5, 7, device="npu").masked_scatter_(there[3] > 1.9, there[3])
    assert_close(bags.cpu(), F.embedding_bag(indices, table, offsets, include_last_offset=True))
    assert_close(scattered.cpu(), torch.zeros(5, 7).masked_scatter_(sampled > 1.9, sampled))


def test_an_error_that_shapes_show_does_not_wait():
    with blocked_stream(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(3, 41, device="npu") @ torch.ones(43, 3, device="npu")


def test_vmap_over_attention():
    attend = torch.func.vmap(torch.func.grad(lambda q: F.scaled_dot_product_attention(q, q, q).sum()))
    q = torch.randn(3, 2, 2, 16, 8)
    assert_close(attend(q.npu()).cpu(), attend(q), rtol=1e-4, atol=1e-4)


@since("2.9", "an unsigned scalar")
@pytest.mark.parametrize("number", [2**63, 2**64 - 1])
def test_a_scalar_past_int64(number):
    x = torch.full((2,), number, dtype=torch.uint64, device="npu")
    assert x.tolist() == [number] * 2 and (x == number).all()
    assert torch.ones(2, device="npu").clamp(min=number).tolist() == [torch.tensor(float(number)).item()] * 2


def test_a_lazy_clone_is_independent_of_its_source():
    source = torch.arange(12.0, device="npu").view(3, 4)[1:].T
    clone, last = source._lazy_clone(), source._lazy_clone()._lazy_clone()
    source.zero_()
    assert clone.stride() == source.stride()
    assert_close([clone.cpu(), last.add_(1).cpu() - 1], [torch.arange(12.0).view(3, 4)[1:].T] * 2)


@pytest.mark.parametrize("make", [torch.conj, torch._neg_view])
def test_record_stream_of_a_view_with_a_flag(make):
    view = make(torch.ones(4, dtype=torch.complex64, device="npu"))
    before = view._use_count()
    view.record_stream(torch.npu.Stream())
    assert view._use_count() == before
