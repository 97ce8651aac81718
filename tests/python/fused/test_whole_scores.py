"""The softmaxes and attentions that hold all their scores."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from fused.checking import FLOATS, assert_near, check, leaf, on_npu


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softmax_and_its_gradient_in_place(dtype):
    scores, values, grad = (torch.randn(2, *shape).to(dtype) for shape in [(3, 5), (5, 4), (3, 4)])
    wide, given = scores.double().requires_grad_(), scores.npu()
    assert torch_npu.npu_attn_softmax_(given) is given
    assert_near(given, wide.softmax(-1))
    torch_npu.npu_attn_softmax_backward_(given, grad.npu(), values.npu())
    assert_near(given, *torch.autograd.grad(wide.softmax(-1) @ values.double(), wide, grad.double()))


@pytest.mark.parametrize("share", [0.0, 0.25])
def test_add_softmax_and_dropout(share):
    found = []

    def fused(x, other):
        found.extend(torch_npu.npu_dropout_with_add_softmax(x, other, 0.5, share, -1))
        return found[2], found[1].detach()

    def formula(x, other):
        weights, kept = (other + 0.5 * x).softmax(-1), found[0][: x.numel()].view(x.shape).cpu()
        assert kept.double().mean().item() == pytest.approx(1 - share, abs=0.06)
        return weights * kept / (1 - share), weights

    check(fused, formula, leaf(2, 3, 10, 20), leaf(2, 3, 10, 20))


@pytest.mark.parametrize("windows", [(2, 3), (6,)])
def test_softmax_over_windows(windows):
    def formula(x, mask, bias, scale):
        return (x.view(2, 3, 2, 4, 5) * scale + mask[:, None] + bias).softmax(-1).view(x.shape)

    given = torch.randn(*windows, 2, 4, 5), torch.randn(3, 4, 5), torch.randn(2, 4, 5)
    check(torch_npu.npu_masked_softmax_with_rel_pos_bias, formula, *given, 0.3)


def test_attention_with_its_projections():
    mask = torch.randn(2, 2, 3, 5)

    def fused(tokens, weights, biases):
        given = *tokens, *weights[:3], mask.npu(), weights[3], *biases
        return torch_npu.npu_multi_head_attention(*given, None, 2, 4, 5, 3, 0.0, True)[0]

    def formula(tokens, weights, biases):
        heads = [
            F.linear(*each).view(2, -1, 2, 4).transpose(1, 2)
            for each in zip(tokens, weights, biases, strict=False)
        ]
        context = F.scaled_dot_product_attention(*heads, mask.double())
        return F.linear(context.transpose(1, 2).reshape(6, 8), weights[3], biases[3])

    tokens = [leaf(6, 8), leaf(10, 8), leaf(10, 8)]
    weights = (torch.randn(4, 8, 8) / 3).requires_grad_()
    check(fused, formula, tokens, weights, leaf(4, 8))
    given = on_npu((*tokens, *weights.detach()[:3], mask, weights.detach()[3]))
    *_, whole, dropped, _ = torch_npu.npu_multi_head_attention(*given, *[None] * 5, 2, 4, 5, 3, 0.5, True)
    assert 0 < dropped.count_nonzero() < dropped.numel()
    assert_near(dropped, (whole * 2 * (dropped != 0)).cpu())
