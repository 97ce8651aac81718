"""Activations, centred norms, losses and products, against PyTorch's operators in float64."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from fused.checking import FLOATS, assert_near, check, leaf, on_npu

each_float = pytest.mark.parametrize("dtype", FLOATS)


@each_float
def test_activations(dtype):
    x = leaf(3, 10, dtype=dtype, strided=True)
    for form in ("none", "tanh"):
        check(torch_npu.npu_gelu, F.gelu, x, approximate=form)
        check(
            torch_npu.npu_gelu_mul,
            lambda x, **how: F.gelu(x[:, :5], **how) * x[:, 5:],
            x.detach(),
            approximate=form,
        )
    check(torch_npu.npu_mish, F.mish, x)
    check(torch_npu.npu_silu, F.silu, x)
    changed = x.detach().npu()
    assert torch_npu.npu_silu_(changed) is changed
    assert_near(changed, F.silu(x.double()))


def centred(x, dims, epsilon):
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    return (x - mean) / (variance + epsilon).sqrt(), mean, (variance + epsilon).rsqrt()


@each_float
def test_layer_norms_of_sums(dtype):
    x, other, gamma, beta = (leaf(*shape, dtype=dtype) for shape in [(3, 2, 8)] * 2 + [(2, 8)] * 2)

    def added(x1, x2, gamma, beta, epsilon):
        normed, mean, rstd = centred(x1 + x2, (1, 2), epsilon)
        return normed * gamma + beta, mean[..., 0], rstd[..., 0], x1 + x2

    def deep(x, gx, beta, gamma, alpha, epsilon):
        normed, mean, rstd = centred(alpha * x + gx, (1, 2), epsilon)
        return normed * gamma + beta, mean, rstd

    check(torch_npu.npu_add_layer_norm, added, x, other, gamma, beta, 1e-3)
    check(
        lambda *given: [torch_npu.npu_deep_norm(*given)[i] for i in (2, 0, 1)],
        deep,
        x,
        other,
        beta,
        gamma,
        0.7,
        1e-3,
    )
    check(
        torch_npu.npu_layer_norm_eval, F.layer_norm, x.detach(), [2, 8], gamma.detach(), beta.detach(), 1e-3
    )


def test_rms_norm_over_its_inputs():
    x1, x2, gamma = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    total = (x1 + x2).double()
    expected = (
        (total.square().mean(1, True) + 1e-6).rsqrt(),
        F.rms_norm(total, [8], gamma.double(), 1e-6),
        total,
    )
    given = on_npu([x1, x2, gamma])
    copies = torch_npu.npu_add_rms_norm_v2_functional(*given)
    for found in (copies, (torch_npu.npu_add_rms_norm_v2(*given), *given[:2])):
        for actual, wanted in zip(found, expected, strict=True):
            assert_near(actual, wanted)


@each_float
def test_group_norms(dtype):
    x, weight, bias = leaf(2, 6, 5, 3, dtype=dtype), leaf(6, dtype=dtype), leaf(6, dtype=dtype)

    def swish(x, groups, weight, bias, eps, slope=1):
        y = F.group_norm(x, groups, weight, bias, eps)
        return y * (slope * y).sigmoid(), *(s[..., 0] for s in centred(x.view(2, groups, -1), 2, eps)[1:])

    check(torch_npu.npu_group_norm_swish, swish, x, 3, weight, bias, 1e-3, 1.7)
    for affine in [(weight.detach(), bias.detach()), (None, None)]:
        check(
            torch_npu.npu_group_norm_silu,
            lambda x, w, b, n, eps: swish(x, n, w, b, eps),
            x.detach(),
            *affine,
            2,
            1e-3,
        )


def test_the_sums_of_several_ranks_give_a_batch_norm():
    x, running = torch.randn(5, 3, 4) + 1, [torch.randn(3), torch.rand(3)]
    parts, mine = x.npu().split([2, 3]), on_npu(running)
    sums = (
        torch.stack(each)
        for each in zip(*(torch_npu.batch_norm_reduce(part, 0) for part in parts), strict=True)
    )
    found = torch_npu.batch_norm_gather_stats_update(
        parts[0], *sums, *mine, 0.1, 1e-3, torch.tensor([8, 12]).npu()
    )
    expected = torch.native_batch_norm(x, None, None, *running, True, 0.1, 1e-3)[1:]
    for actual, wanted in zip([*found, *mine], [*expected, *running], strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3])
def test_the_gradient_of_a_renormalization(p):
    x, grad = torch.randn(3, 4) * torch.tensor([0.01, 1, 1, 5]), torch.randn(3, 4)
    wide = x.double().requires_grad_()
    y = wide * (0.8 / wide.abs().pow(p).sum(0).pow(1 / p)).clamp(max=1)
    assert_near(
        torch_npu.npu_renorm_backward(grad.npu(), x.npu(), p, 1, 0.8),
        *torch.autograd.grad(y, wide, grad.double()),
    )


def test_cross_entropy_with_soft_labels():
    labels = torch.randn(4, 7).softmax(1)
    check(
        torch_npu.npu_softmax_cross_entropy_with_logits,
        lambda x, y: F.cross_entropy(x, y, reduction="none"),
        leaf(4, 7),
        labels,
    )


@pytest.mark.parametrize("keeps_logits", [False, True])
def test_two_parts_of_a_vocabulary_give_the_whole_loss(keeps_logits):
    x, weight = torch.randn(11, 8).half(), torch.randn(12, 8).half()
    target, grad = torch.tensor([0, 5, 6, 11, 3, 7, 6, 2, 9, 5, 10]), torch.rand(11)
    wide = [x.double().requires_grad_(), weight.double().requires_grad_()]
    loss = F.cross_entropy(wide[0] @ wide[1].T, target, reduction="none")
    dx, dweight = torch.autograd.grad(loss, wide, grad.double())

    x, weights = x.npu(), weight.npu().chunk(2)
    ranks = [
        torch_npu.npu_fused_linear_online_max_sum(x, w, target.npu(), 6 * i, 6 * i + 6, keeps_logits)
        for i, w in enumerate(weights)
    ]
    assert ranks[0][3].tolist() == [0b01101100, 0b11111101]
    top = ranks[0][0].maximum(ranks[1][0])
    total = sum(rank[1] * (rank[0] - top).exp() for rank in ranks)
    predicted = torch.where(target.npu() < 6, *(rank[2] + rank[0] - top for rank in ranks))
    grads = []
    for (*_, mask, own, logits), w in zip(ranks, weights, strict=True):
        found, softmax = torch_npu.npu_fused_cross_entropy_loss_with_max_sum(
            top, total, predicted, vocab_parallel_logits=logits
        )
        assert_near(found, loss, torch.float16)
        backward = torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward
        grads.append(backward(grad.npu(), x, w, mask, own, 0.0, top, total, softmax))
    assert_near(grads[0][0] + grads[1][0], dx)
    assert_near(torch.cat([grads[0][1], grads[1][1]]), dweight)


@each_float
def test_products(dtype):
    check(
        torch_npu.npu_linear, F.linear, leaf(3, 5, dtype=dtype), leaf(4, 5, dtype=dtype), leaf(4, dtype=dtype)
    )
    left, right = leaf(2, 3, 4, 5, dtype=dtype), leaf(3, 5, 2, dtype=dtype)
    check(torch_npu.npu_bmmV2, lambda a, b, _: a @ b, left, right, [])
    check(torch_npu.npu_bmmV2, lambda a, b, _: (a @ b).sum(0), left, right, [3, 4, 2])


@pytest.mark.parametrize("name", ["npu_batch_gather_matmul", "npu_batch_gather_matmul_"])
def test_each_row_gets_its_own_adapter(name):
    y, x, up, down = (torch.randn(shape).half() for shape in [(4, 9), (4, 5), (3, 2, 6, 2), (3, 2, 2, 5)])
    indices, expected = torch.tensor([2, -1, 0, 2]).int(), y.double()
    for row in (0, 2, 3):
        expected[row, 3:] += (
            0.5 * up[indices[row], 1].double() @ down[indices[row], 1].double() @ x[row].double()
        )
    given = on_npu([y, x, up, indices, down])
    assert getattr(torch_npu, name)(*given, 1, 0.5, 3, 6) is given[0]
    assert_near(given[0], expected)


@pytest.mark.parametrize(
    ("mode", "most", "divisor", "rate"), [(0, 1.0, 4, 0.1), (0, -1.0, 1, 0.1), (1, 1.0, 1, 0.3)]
)
def test_berts_adam(mode, most, divisor, rate):
    state, grad = list(torch.rand(3, 7)), torch.randn(7)
    g = grad.double() / divisor
    m, v = 0.9 * state[1] + 0.1 * g, 0.8 * state[2] + 0.2 * g * g
    expected = state[0] - rate * m / (v.sqrt() + 1e-3) - 0.1 * 0.2 * state[0], m, v
    found = torch_npu.npu_bert_apply_adam(
        0.1, 0.9, 0.8, 1e-3, grad.npu(), most, 4.0, 0.2, 0.3, mode, out=on_npu(state)
    )
    for actual, wanted in zip(found, expected, strict=True):
        assert_near(actual, wanted)


def test_a_float_status_can_be_prepared_but_not_read():
    status = torch_npu.npu_alloc_float_status(torch.ones(1).half().npu())
    assert status.dtype == torch.float32 and torch_npu.npu_clear_float_status(status).tolist() == [0] * 8
    assert not hasattr(torch_npu, "npu_get_float_status")
