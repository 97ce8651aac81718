"""Run by test_card_rules.py under --fail-on slow,differs, on an A2."""

import pytest
import torch
import torch.nn.functional as F

x = torch.rand(4, 8).npu()
index = torch.zeros(4, 8, dtype=torch.long).npu()


def adamw_step(lr):
    weight = torch.nn.Parameter(x.clone())
    weight.grad = x.clone()
    torch.optim.AdamW([weight], lr=lr, fused=True).step()


# The rule, a call that breaks it, and one that does not.
CASES = {
    "amax": ("cpu-fallback", *(lambda r=r: x.scatter_reduce(1, index, x, r) for r in ("amax", "sum"))),
    "bfloat16 sum": (
        "cpu-fallback",
        lambda: x.bfloat16().scatter_reduce(1, index, x.bfloat16(), "sum"),
        lambda: x.bfloat16().scatter_add(1, index, x.bfloat16()),
    ),
    "an overload": (
        "cpu-fallback",
        lambda: x.scatter(1, index, 2.0, reduce="add"),
        lambda: x.scatter(1, index, 2.0),
    ),
    "out": (
        "cpu-fallback",
        lambda: torch.nanmedian(x, 1, out=(x.new_empty(4), index.new_empty(4))),
        lambda: torch.nanmedian(x, 1),
    ),
    "fraction": ("cpu-fallback", lambda: x.var(correction=0.5), lambda: x.var(correction=2.0)),
    "tensor lr": ("cpu-fallback", lambda: adamw_step(torch.tensor(0.1).npu()), lambda: adamw_step(0.1)),
    "cholesky": (
        "cpu-fallback",
        lambda: torch.linalg.eigh(x[:1, :1]),
        lambda: torch.linalg.cholesky(x[:1, :1]),
    ),
    "sort": ("slow-kernel", lambda: index.argsort(), lambda: index.float().argsort()),
    "cumsum": ("slow-kernel", lambda: index.cumsum(1), lambda: x.cumsum(1)),
    "gelu": ("other-result", lambda: F.gelu(x), lambda: F.gelu(x, approximate="tanh")),
}


@pytest.mark.parametrize("name", CASES)
def test_a_slow_or_different_call(name):
    rule, breaks, keeps = CASES[name]
    for _ in range(3):
        keeps()
        with pytest.raises(RuntimeError, match=f"--allow {rule}:"):
            breaks()


def test_the_compatible_implementation_has_the_exact_gelu():
    torch.npu.use_compatible_impl(True)
    torch.testing.assert_close(F.gelu(x).cpu(), F.gelu(x.cpu()))
    torch.npu.use_compatible_impl(False)
    with pytest.raises(RuntimeError, match="--fail-on differs"):
        F.gelu(x)


def test_a_card_keeps_the_padding_of_packed_sequences():
    rnn, steps = torch.nn.utils.rnn, torch.ones(3, 2, 4)
    with pytest.raises(RuntimeError, match="keeps the padding"):
        rnn.pack_padded_sequence(steps.npu(), [3, 1])
    packed = rnn.pack_padded_sequence(steps, [3, 3]).to("npu")
    assert rnn.pad_packed_sequence(packed, total_length=3)[0].cpu().equal(steps)
    for option in ("total_length", "padding_value"):
        with pytest.raises(RuntimeError, match=f"ignores `{option}`"):
            rnn.pad_packed_sequence(packed, **{option: 4})
