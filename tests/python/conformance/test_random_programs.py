"""Random programs of views, writes, resizes, frees and correctly ordered streams give the CPU's values."""

import contextlib

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

VIEWS = [
    lambda x: x.T,
    lambda x: x[::2],
    lambda x: x[:, x.size(1) // 2 :],
    lambda x: x.reshape(1, -1),
    lambda x: x.diagonal()[None],
]
WRITES = [
    lambda x, y: x.mul_(-1),
    lambda x, y: x.add_(y.sum() % 7),
    lambda x, y: x.copy_(y.flatten()[:1].clone()),
    lambda x, y: x.masked_fill_(x > 3, 2),
    lambda x, y: torch.cumsum(x % 3, 1, out=x),
    lambda x, y: torch._foreach_add_([x, y], 1),
    lambda x, y: x.copy_(x.to("cpu") + 1, non_blocking=True),
]
RESULTS = [
    lambda x, y: (x[:, :1] * y[:1, :90] % 11)[:90],
    lambda x, y: x.sort(dim=0, stable=True).values,
    lambda x, y: torch.cat([x.flatten(), y.flatten()])[None, :9000],
    lambda x, y: x[x >= x.max()][None],
    lambda x, y: torch.flip(x, [1]).roll(1),
]
KINDS = ["new", "view", "write", "write", "result", "result", "resize", "free", "switch", "stall"]
STEPS = st.tuples(st.sampled_from(KINDS), *[st.integers(0, 99)] * 3)


def execute(program, device):
    streams = (
        [torch.npu.default_stream(), torch.npu.Stream(), torch.npu.Stream()] if device == "npu" else None
    )
    live = [torch.arange(6, device=device).view(2, 3)]
    with contextlib.ExitStack() as selected:
        for kind, a, b, choice in program:
            x, y = live[a % len(live)], live[b % len(live)]
            if streams:
                x.record_stream(torch.npu.current_stream()), y.record_stream(torch.npu.current_stream())
            if kind == "new":
                live.append(torch.arange((a + 1) * (b + 1), device=device).view(a + 1, b + 1) % (choice + 1))
            elif kind == "view":
                live.append(VIEWS[choice % len(VIEWS)](x))
            elif kind == "write":
                WRITES[choice % len(WRITES)](x, y)
            elif kind == "result":
                live.append(RESULTS[choice % len(RESULTS)](x, y))
            elif kind == "resize" and x.is_contiguous():
                kept = x.numel()
                x.resize_(1, kept + 50 * b)[0, kept:] = choice
            elif kind == "free" and len(live) > 1:
                del live[a % len(live)]
            elif kind == "switch" and streams:
                streams[choice % 3].wait_stream(torch.npu.current_stream())
                selected.enter_context(torch.npu.stream(streams[choice % 3]))
            elif kind == "stall" and streams:
                torch.npu._sleep(1_000_000)
        return [tensor.cpu() for tensor in live]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(STEPS, min_size=10, max_size=60))
def test_random_programs_match_the_cpu(program):
    assert_close(execute(program, "npu"), execute(program, "cpu"))
