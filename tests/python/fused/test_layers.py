import pytest
import torch
import torch.nn.functional as F

import torch_npu
from fused.checking import FLOATS, assert_near, check, leaf, on_npu
from torch_npu.contrib.function import dropout_with_byte_mask
from torch_npu.contrib.module import DropoutWithByteMask

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
both_paths = pytest.mark.parametrize("strided", [False, True])


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon) ** -0.5
    return x * rstd * gamma, rstd


def rotary(x, cos, sin, mode="half"):
    width = x.shape[-1]
    turn = torch.tensor([[0.0, 1.0], [-1.0, 0.0]], dtype=x.dtype)
    same = torch.eye(width // 2, dtype=x.dtype)
    return x * cos + x @ (torch.kron(turn, same) if mode == "half" else torch.kron(same, turn)) * sin


@each_float
@both_paths
@pytest.mark.parametrize(
    ("shape", "normed"), [((2, 3, 8), 1), ((3, 333, 77), 1), ((4, 5, 7), 2), ((9,), 1), ((0, 8), 1)]
)
def test_rms_norm(dtype, strided, shape, normed):
    for gamma_dtype in (dtype, torch.float32):
        x = leaf(*shape, dtype=dtype, strided=strided)
        gamma = leaf(*shape[-normed:], dtype=gamma_dtype)
        _, rstd = check(torch_npu.npu_rms_norm, rms_norm, x, gamma, epsilon=1e-3)
        assert rstd.dtype == torch.float32 and not rstd.requires_grad


def test_add_rms_norm():
    def formula(x1, x2, gamma):
        return *rms_norm(x1 + x2, gamma), x1 + x2

    check(torch_npu.npu_add_rms_norm, formula, leaf(3, 5, 40), leaf(3, 5, 40), leaf(40))
    x = leaf(2, 4).npu()
    assert torch.autograd.grad(torch_npu.npu_add_rms_norm(x, x, x[0].detach())[2].sum(), x)[0].eq(2).all()


@each_float
@both_paths
@pytest.mark.parametrize("mode", ["half", "interleave"])
@pytest.mark.parametrize("table", [(1, 1, 70, 38), (2, 1, 70, 38), (2, 7, 70, 38), (70, 38)])
@pytest.mark.parametrize("learned", [False, True])
def test_rotary_mul(dtype, strided, mode, table, learned):
    x = leaf(2, 70, 7, 50, dtype=dtype, strided=strided)[..., :38].transpose(1, 2)
    cos, sin = (torch.rand(table, dtype=dtype, requires_grad=learned) for _ in range(2))
    check(torch_npu.npu_rotary_mul, rotary, x, cos, sin, mode)


def test_rotary_mul_rounds_its_tables_and_takes_a_matrix():
    x, cos, sin = torch.randn(3, 2, 5, 8, device="npu")
    low = x.bfloat16()
    assert torch_npu.npu_rotary_mul(low, cos, sin).equal(
        torch_npu.npu_rotary_mul(low, cos.bfloat16(), sin.bfloat16())
    )
    check(
        torch_npu.npu_rotary_mul,
        lambda x, cos, sin, rotate: x * cos + x @ rotate * sin,
        *torch.randn(3, 2, 5, 8),
        rotate=torch.randn(8, 8),
    )


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_one_pass_kernels_convert_every_value_as_pytorch_does(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1)
    x = torch.cat([x, torch.zeros_like(x)], 1).repeat_interleave(16, 1)
    for factor in (1.0, 0.333, 3.0, 1e-3):
        cos = torch.full((32,), factor, dtype=dtype)
        actual = torch_npu.npu_rotary_mul(x.npu(), cos.npu(), torch.zeros_like(cos).npu())[:, :16]
        torch.testing.assert_close(actual.cpu(), (x * cos)[:, :16], rtol=0, atol=0, equal_nan=True)


def swiglu(x, dim=-1):
    gate, value = x.unflatten(dim, (2, x.shape[dim] // 2)).unbind(dim % x.dim())
    return F.silu(gate) * value


@each_float
@both_paths
@pytest.mark.parametrize(("shape", "dim"), [((700, 202), -1), ((4, 6, 5), 1), ((6,), 0), ((0, 8), -1)])
def test_swiglu(dtype, strided, shape, dim):
    check(torch_npu.npu_swiglu, swiglu, leaf(*shape, dtype=dtype, strided=strided), dim=dim)


def test_swiglu_over_the_whole_range():
    extremes = torch.tensor([-3e38, -1e30, -200, 200, 1e30, torch.inf, torch.nan])
    gate = torch.cat([extremes, torch.linspace(-86, 100, 20001)])
    x = torch.cat([gate, torch.ones_like(gate)])
    expected = swiglu(x.double()).float()
    torch.testing.assert_close(
        torch_npu.npu_swiglu(x.npu()).cpu(), expected, rtol=1e-6, atol=0, equal_nan=True
    )


@each_float
@pytest.mark.parametrize("approximate", [0, 1])
@pytest.mark.parametrize("left", [False, True])
def test_geglu(dtype, approximate, left):
    def formula(x, dim, approximate, left):
        value, gate = x.chunk(2, dim)[:: -1 if left else 1]
        activation = F.gelu(gate, approximate="tanh" if approximate else "none")
        return value * activation, activation

    check(torch_npu.npu_geglu, formula, leaf(3, 10, 7, dtype=dtype), 1, approximate, left)


@each_float
def test_fast_gelu(dtype):
    def formula(x):
        return x / (1 + torch.exp(-1.702 * x.abs())) * torch.exp(0.851 * (x - x.abs()))

    for operator in (torch_npu.fast_gelu, torch_npu.npu_fast_gelu):
        check(operator, formula, leaf(5, 9, dtype=dtype))


@each_float
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0.0), (True, 0.0), (True, 0.2)])
def test_cross_entropy(dtype, reduction, weighted, smoothing):
    def formula(x, target, weight, **options):
        nothing = x.new_empty(0)
        return F.cross_entropy(x, target, weight, **options).reshape(-1), x.log_softmax(1), nothing, nothing

    target = torch.tensor([3, -100, 0, 10, 3, 7])
    weight = torch.rand(11) if weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing}
    check(torch_npu.npu_cross_entropy_loss, formula, leaf(6, 11, dtype=dtype), target, weight, **options)


def test_dtype_cast():
    x = torch.randn(5, device="npu", requires_grad=True)
    for dtype in (torch.bfloat16, torch_npu.bfloat16):
        y = torch_npu.npu_dtype_cast(x, dtype)
        assert y.dtype == torch.bfloat16 and y.equal(x.bfloat16())
    y.sum().backward()
    assert x.grad.equal(torch.ones_like(x))
    assert torch.ops.npu._npu_dtype_cast(x, torch.half).equal(x.half())


def test_dropout_with_byte_mask():
    x = torch.ones(20000, device="npu", requires_grad=True)
    layer = DropoutWithByteMask(0.75)
    y = layer(x)
    y.sum().backward()
    assert y.unique().tolist() == [0, 4] and abs(y.mean().item() - 1) < 0.06 and x.grad.equal(y)
    assert layer.eval()(x).equal(x)
    for bad in ({"p": 1.5}, {"inplace": True}):
        with pytest.raises(ValueError, match="ERR01"):
            dropout_with_byte_mask(x, **bad)


def test_dtype_cast_reads_hifloat8():
    x = torch.tensor([1.0, -0.5, 3.0], device="npu")
    packed = torch_npu.npu_dtype_cast(x, torch_npu.hifloat8)
    assert torch_npu.npu_dtype_cast(packed, torch.float16, input_dtype=torch_npu.hifloat8).equal(x.half())
    with pytest.raises(RuntimeError, match="input_dtype says that input is a tensor of Byte"):
        torch_npu.npu_dtype_cast(x, torch.float16, input_dtype=torch_npu.hifloat8)


def test_a_derived_gradient_leaves_the_programs_backward_pass_alone():
    """Tiny work runs on the thread of that pass, among its hooks and its list of what is needed."""
    x, saved = leaf(3).detach().npu().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = torch_npu.npu_fast_gelu(x)
        ones = torch.ones_like(y)
        torch.npu.synchronize()
        (grad,) = torch.autograd.grad(y, x, ones)
        with torch.inference_mode():
            direct = torch_npu.npu_fast_gelu_backward(ones, x)
    wide = x.detach().cpu().double().requires_grad_()
    assert_near(grad, torch.autograd.grad((wide * (1.702 * wide).sigmoid()).sum(), wide)[0])
    assert direct.equal(grad) and len(saved) == 1


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gemma_rms_norm(dtype):
    def formula(x, gamma, epsilon):
        rstd = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return x * rstd * (1 + gamma), rstd

    check(
        torch_npu.npu_gemma_rms_norm, formula, torch.randn(3, 5, 24).to(dtype), torch.randn(24).to(dtype), 0.1
    )


def test_matmul_add_keeps_float32():
    x, weight, total = torch.randn(7, 3).half(), torch.randn(7, 10).half()[:, ::2], torch.randn(3, 5)
    given = on_npu((x, weight, total))
    torch_npu._npu_matmul_add_fp32(*given)
    assert_near(given[2], total + x.double().T @ weight.double())


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(("left", "right"), [("bmk", "bkn"), ("mbk", "bkn"), ("mbk", "bnk")])
def test_transposed_product(left, right, parts):
    def formula(x, weight, **_):
        product = torch.einsum(f"{left},{right}->mbn", x, weight)
        return product if parts == 1 else torch.stack(product.flatten(1).chunk(parts, 1))

    sizes = {"b": 4, "m": 3, "k": 16, "n": 5}
    factors = [torch.randn([sizes[letter] for letter in order]).bfloat16() for order in (left, right)]
    orders = {"perm_x1": [*map(left.index, "bmk")], "perm_x2": [*map(right.index, "bkn")]}
    check(torch_npu.npu_transpose_batchmatmul, formula, *factors, **orders, batch_split_factor=parts)
    with pytest.raises(RuntimeError, match="perm_y must be"):
        torch_npu.npu_transpose_batchmatmul(*on_npu(factors), **orders, perm_y=[0, 1, 2])


@pytest.mark.parametrize("residual", [False, True])
def test_hyper_connections(residual):
    def before(x, phi, alpha, bias, gamma, out_flag):
        rstd = (x.flatten(1).square().mean(1) + 1e-6) ** -0.5
        mixes = torch.einsum("tnd,nd,mnd->tm", x, gamma, phi.view(-1, 4, 16))
        factors = alpha.repeat_interleave(torch.tensor([4, 4, 16][: len(alpha)]))
        logits = mixes * rstd[:, None] * factors + bias
        pre, matrix = (
            logits[:, :4].sigmoid() + 1e-6,
            logits[:, 8:].view(3, 4, 4) if residual else torch.zeros(1),
        )
        return torch.einsum("tn,tnd->td", pre, x), 2 * logits[:, 4:8].sigmoid(), matrix, rstd, mixes, pre

    def after(x, matrix, output, post):
        return (torch.einsum("tij,tid->tjd", matrix, x) if residual else x) + torch.einsum(
            "tn,td->tnd", post, output
        )

    x, rows = leaf(3, 4, 16, dtype=torch.float16), 24 if residual else 8
    weights = leaf(rows, 64), leaf(2 + residual), leaf(rows)
    # Without the residual's matrix it has no gradient.
    given = [tensor.detach().requires_grad_(residual) for tensor in (x, *weights, torch.randn(4, 16) / 4)]
    check(torch_npu.npu_mhc_pre, before, *given[:4], gamma=given[4], out_flag=1)
    assert torch_npu.npu_mhc_pre(*on_npu((x, *weights)))[3:] == (None,) * 3
    # HF32 has the 10 bits of float16's fraction, which these weights have with one more, a tie.
    tied = on_npu([x, torch.full((rows, 64), 1 + 2**-11), *weights[1:]])
    mixes = torch_npu.npu_mhc_pre(*tied, out_flag=1, inner_precise=1)[4]
    assert_near(mixes, x.double().sum((1, 2))[:, None].expand(3, rows) * (1 + 2**-10))
    check(
        torch_npu.npu_mhc_post,
        after,
        x,
        leaf(3, 4, 4) if residual else None,
        leaf(3, 16, dtype=torch.float16),
        leaf(3, 4),
    )


@pytest.mark.parametrize("shape", [(3, 4, 4), (2, 35, 6, 6)])
def test_sinkhorn(shape):
    def formula(x, eps, num_iters, out_flag):
        x = x.softmax(-1) + eps
        for dim in [-2] + [-1, -2] * (num_iters - 1):
            x = x / (x.sum(dim, keepdim=True) + eps)
        return x

    check(torch_npu.npu_mhc_sinkhorn, formula, leaf(*shape), eps=1e-3, num_iters=3, out_flag=1)
    assert torch_npu.npu_mhc_sinkhorn(torch.randn(shape).npu())[1:] == (None, None)
