"""FlexAttention, eager and compiled, against the formula in float64."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without torch.compile", "ignore:return_lse"
)
LENGTH = 20


def is_visible(batch, head, row, column):
    """The first row sees nothing."""
    return column < row


def attend(query, key, value, slopes, mask):
    def with_bias(score, batch, head, row, column):
        return score + slopes[head] * (column - row)

    return flex_attention(query, key, value, with_bias, mask, enable_gqa=True, return_lse=True)


def by_formula(query, key, value, slopes):
    key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
    distance = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]
    scores = (query @ key.mT / 4 + slopes[:, None, None] * distance).masked_fill(distance >= 0, -torch.inf)
    return scores[:, :, 1:].softmax(-1) @ value, scores[:, :, 1:].logsumexp(-1)


def inputs():
    torch.manual_seed(0)
    return [*(torch.randn(2, heads, LENGTH, 16) for heads in (4, 2, 2)), torch.rand(4)]


def causal():
    return create_block_mask(is_visible, None, None, LENGTH, LENGTH, device="npu")


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_values_and_gradients(backend):
    function = torch.compile(attend, backend=backend, fullgraph=True) if backend else attend
    given, exact = (
        [move(x).requires_grad_() for x in inputs()] for move in (torch.Tensor.npu, torch.Tensor.double)
    )
    output, sums = function(*given, causal())
    assert not output[:, :, 0].any() and sums[:, :, 0].isneginf().all()
    found, expected = (output[:, :, 1:], sums[:, :, 1:]), by_formula(*exact)
    for results in (found, expected):
        sum(result.sin().sum() for result in results).backward()
    for mine, theirs in zip(
        [*found, *(x.grad for x in given)], [*expected, *(x.grad for x in exact)], strict=True
    ):
        torch.testing.assert_close(mine.cpu().double(), theirs, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_autocast_in_inference(backend):
    function = torch.compile(attend, backend=backend, fullgraph=True) if backend else attend
    with torch.inference_mode(), torch.autocast("npu", torch.bfloat16):
        output, _ = function(*(x.npu() for x in inputs()), causal())
    assert output.dtype == torch.bfloat16
    expected, _ = by_formula(*(x.double() for x in inputs()))
    torch.testing.assert_close(output[:, :, 1:].cpu().double(), expected, atol=0.05, rtol=0.05)


def test_other_devices_are_still_refused():
    with pytest.raises(ValueError, match="only supported on"):
        flex_attention(*torch.ones(3, 1, 1, 4, 16, device="meta"))
