"""Run by test_card_rules.py under --strict, once for each card. One test for each rule."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from anypu._native import C


def t(*shape, **options):
    return torch.ones(shape, device="npu", **options)


def of_rank(rank, **options):
    return t(*[1] * rank, **options)


def backward_of(function, x):
    function(x.requires_grad_()).sum().backward()


def ctc(length):
    return F.ctc_loss(t(4, 1, 3), t(1, 2, dtype=torch.long), [4], [length])


def double(*shape):
    return t(*shape, dtype=torch.float64)


def long(*shape):
    return t(*shape, dtype=torch.long)


# For each documented limit: a call that crosses it, and one that comes close.
LIMITS = {
    "kron": (lambda: torch.kron(of_rank(5), t(1)), lambda: torch.kron(of_rank(4), t(1))),
    "isin.Tensor_Tensor": (lambda: torch.isin(of_rank(8), t(1)), lambda: torch.isin(of_rank(7), of_rank(8))),
    "copy_": (
        lambda: of_rank(6, dtype=torch.int16).copy_(t(1)),
        lambda: of_rank(5, dtype=torch.int16).copy_(t(1)),
    ),
    "multilabel_margin_loss": (
        lambda: F.multilabel_margin_loss(t(50001, 2), long(50001, 2)),
        lambda: F.multilabel_margin_loss(t(2), long(2)),
    ),
    "fft_rfftn": (lambda: torch.fft.rfftn(double(4)), lambda: torch.fft.rfftn(t(4))),
    "lstm.input": (
        lambda: nn.LSTM(2, 3, proj_size=1).npu()(t(1, 1, 2)),
        lambda: nn.LSTM(2, 3).npu()(t(1, 1, 2)),
    ),
    "kl_div": (
        lambda: F.kl_div(t(2), t(2, requires_grad=True), reduction="sum"),
        lambda: F.kl_div(t(2), t(2), reduction="sum", log_target=True),
    ),
    "binary_cross_entropy_with_logits": (
        lambda: F.binary_cross_entropy_with_logits(t(2), t(2, requires_grad=True)),
        lambda: F.binary_cross_entropy_with_logits(t(2, requires_grad=True), t(2)),
    ),
    "_ctc_loss": (lambda: ctc(0), lambda: ctc(1)),
    "addcmul": (
        lambda: long(2, 1).addcmul(long(1, 2), long(1)),
        lambda: long(2, 1).addcmul(long(2, 1), long(1)),
    ),
    "rnn_tanh.input": (lambda: nn.RNN(1, 1).npu()(t(1, 1, 1)), None),
    "rnn_relu.input": (lambda: nn.RNN(1, 1, nonlinearity="relu").npu()(t(1, 1, 1)), None),
    "gru.input": (
        lambda: nn.GRU(1, 1, 2, dropout=0.5).npu()(t(1, 1, 1)),
        lambda: nn.GRU(1, 1).npu()(t(1, 1, 1)),
    ),
    "nanquantile.scalar": (lambda: t(2).nanquantile(0.5), None),
}
ROWS = [
    (row, LIMITS.get(row["operator"]) or LIMITS["{operator} {name}".format(**row)])
    for row in C.npu.chip_rows(C.npu.chip().name, "limits")
    if row["effect"] == "documented-limit"
]


@pytest.mark.parametrize(("row", "calls"), ROWS, ids=[row["operator"] for row, _ in ROWS])
def test_a_documented_limit(row, calls):
    crosses, comes_close = calls
    for _ in range(2):
        with pytest.raises(RuntimeError, match=re.escape("{operator}: {limit} ({source})".format(**row))):
            crosses()
        if comes_close:
            comes_close()


@pytest.mark.parametrize("call", [torch.lgamma, torch.mode, torch.poisson])
def test_an_operator_that_the_card_would_run_on_the_cpu(call):
    with pytest.raises(RuntimeError, match=r"run it on the CPU. .*card_cases.py:\d+.* --allow cpu-fallback:"):
        call(t(1, 1))


def test_strict_accepts_what_ordinary_models_do():
    for mode in ("nearest", "bilinear", "bicubic"):
        backward_of(lambda x, mode=mode: F.interpolate(x, scale_factor=2.0, mode=mode), t(1, 1, 4, 4))
    backward_of(lambda x: F.gelu(F.group_norm(x, 2)), t(2, 8, 2))
    t(2**11).repeat_interleave(2**11), torch.var_mean(t(2)), torch.linalg.cholesky(t(1, 1))
    assert F.embedding_bag(long(1, 1), t(2, 2)).tolist() == [[1, 1]]


def test_what_is_allowed_runs():
    assert t(1).digamma().item() == pytest.approx(-0.5772157)


def test_strict_refuses_the_users_float64_cast_and_not_pytorchs():
    with pytest.raises(RuntimeError, match="--allow float64-cast"):
        t(1).double()
    with pytest.warns(UserWarning, match="does not cast to float64"):
        assert nn.Linear(1, 1).npu().double().weight.dtype == torch.float32
    assert repr(t(1) / 2) == "tensor([0.5000], device='npu:0')"


def test_float64_survives_everything_but_the_cast():
    kept = [double(1), double(1).double(), torch.ones(1).double().npu(), t(1).to("npu", torch.float64)]
    assert [x.dtype for x in [*kept, t(1) + double(1), t(1).sum(dtype=torch.float64)]] == [torch.float64] * 6


@pytest.mark.parametrize(
    "call",
    [
        lambda **format: torch.empty(2, 3, 4, 5, device="npu", **format),
        lambda **format: t(2, 3, 4, 5).contiguous(**format),
        lambda **format: t(2, 3, 4, 5).to(**format),
        lambda **format: nn.Conv2d(3, 3, 3).to("npu", **format),
    ],
)
def test_channels_last_is_refused(call):
    with pytest.raises(RuntimeError, match=r"(?s)channels_last.*ERR01007 OPS feature not supported"):
        call(memory_format=torch.channels_last)


def test_a_permuted_tensor_that_only_looks_like_channels_last_works():
    x = t(2, 4, 4, 64, requires_grad=True).permute(0, 3, 1, 2)[:, ::2]
    y = F.group_norm(F.conv2d(F.pad(x.half().float(), (1, 1)), t(32, 32, 1, 1)), 32)
    torch.cat([y, y]).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.bits8, torch.uint4])
def test_a_dtype_that_the_card_lacks(dtype):
    with pytest.raises(RuntimeError, match="ERR01007"):
        torch.empty(2, dtype=dtype, device="npu")


def test_allocations_are_padded():
    before = torch.npu.memory_allocated()
    held = t(128)
    blocks = 1 if "950" in torch.npu.get_device_name() else 2
    assert torch.npu.memory_allocated() - before == blocks * held.nbytes


def test_errors_end_with_the_vendors_line():
    line = r"\n\[ERROR\] \d{4}-\d\d-\d\d-\d\d:\d\d:\d\d \(PID:\d+, "
    line += r"Device:0, RankID:-1\) ERR01001 OPS invalid parameter$"
    with pytest.raises(RuntimeError, match=line):
        t(2) + torch.ones(2)


TAKE_INT32 = {
    "cross_entropy": F.cross_entropy,
    "cross_entropy of images": lambda x, labels: F.cross_entropy(x[..., None, None], labels[:, None, None]),
    "one_hot": lambda x, labels: x * F.one_hot(labels, 5),
    "take": torch.take,
    "put_": lambda x, labels: x.clone().put_(labels, x[:, 0]),
}


@pytest.mark.parametrize("name", TAKE_INT32)
def test_a_card_takes_int32_indices(name):
    def result_and_gradient(x, labels):
        result = TAKE_INT32[name](x.requires_grad_(), labels)
        return result, torch.autograd.grad(result.square().sum(), x)[0]

    x, labels = torch.randn(3, 5), torch.tensor([4, 0, 2])
    actual = result_and_gradient(x.npu(), labels.int().npu())
    torch.testing.assert_close(actual, result_and_gradient(x, labels), check_device=False)


def test_dtypes_and_arguments_that_only_a_card_takes():
    def same(actual, expected):
        torch.testing.assert_close(actual, expected, check_device=False)

    x, whole = torch.tensor([[2.0, 0], [1, 4]]), torch.tensor([-4, 1, 3]).int()
    same(torch.addmv(x[0].half().npu(), x.npu(), x[1].npu()), x[0] + x @ x[1])
    same(torch.inverse(x.half().npu()), x.inverse().half())
    same(torch.inverse(x.half().npu(), out=t(0).half()), x.inverse().half())
    same(x.npu().renorm(0, 0, 1), x / torch.tensor([[1], [2]]))
    for in_place in (False, True):
        same(F.hardsigmoid(whole.npu(), in_place), torch.tensor([0, 0, 1]).int())
    image = x[None, None]
    same(
        torch._nnpack_spatial_convolution(image.npu(), image.npu(), None, [1, 0]),
        F.conv2d(image, image, padding=(1, 0)),
    )
    draws = []
    for dtype in (torch.int32, torch.float32):
        torch.manual_seed(0)
        draws.append(t(9, dtype=dtype).normal_(0, 50).int())
    assert draws[0].any() and draws[0].equal(draws[1])


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.LSTM])
def test_an_lstm_takes_float16_beside_float32_weights(kind):
    if kind is nn.LSTMCell and "950" in torch.npu.get_device_name():
        pytest.skip("this chip has no kernel for the cell")

    def outcome(module, x):
        state = x[None] if kind is nn.LSTM else x
        if kind is nn.LSTM:
            y = torch.lstm(x[None], (state, state), module._flat_weights, True, 1, 0, True, False, False)[0]
        else:
            y = module(x, (state, state))[0]
        return y.float(), torch.autograd.grad(y.sum(), list(module.parameters()))

    module, x = kind(4, 4), torch.randn(2, 4).half()
    expected = outcome(module, x.float())
    torch.testing.assert_close(
        outcome(module.npu(), x.npu()), expected, check_device=False, rtol=0.01, atol=0.01
    )


def test_a_synchronized_norm_fills_out():
    out = t(0)
    torch.batch_norm_elemt(t(2, 1), t(1) * 3, t(1), t(1) / 2, t(1) * 4, 0.0, out=out)
    assert out.tolist() == [[7], [7]]
