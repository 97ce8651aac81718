"""What the calls that cross a limit, or come close to it, are made of."""

import torch

import torch_npu

f16, bf16, f32, i32, i64 = torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64
ops = torch.ops.npu
# The communicator that `samples.group_of_one` makes.
GROUP = "samples"


def ones(*shape, dtype=f16):
    return torch.ones(shape, dtype=dtype).npu()


def numbers(values, dtype=i64):
    return torch.tensor(values, dtype=dtype).npu()


def tiled(*shape):
    torch.npu.config.allow_internal_format = True
    weight = torch_npu.npu_format_cast(ones(*shape), torch_npu.Format.FRACTAL_NZ)
    torch.npu.config.allow_internal_format = False
    return weight


def pair(call, crossing, close):
    """Each of the two is a dict of keywords."""
    return lambda: call(**crossing), lambda: call(**close)


def vary(call, keyword, crossing, close, **others):
    return pair(call, {keyword: crossing} | others, {keyword: close} | others)


def lazily(call, keyword, crossing, close, **others):
    return lambda: call(**{keyword: crossing()}, **others), lambda: call(**{keyword: close()}, **others)


def with_value(call, crossing, close):
    return lambda: call(crossing), lambda: call(close)
