import torch

import torch_npu
from fused.calls import (
    f16,
    f32,
    ones,
    ops,
    vary,
    with_value,
)


def written_by_hand():
    r = torch.randn
    yield "npu_dtype_cast", {"input": r(4, 8), "dtype": torch.float16}


def quantize(shape, dtype=f16, **options):
    return ops.npu_dynamic_mx_quant(ones(*shape, dtype=dtype), dst_type=torch.float8_e4m3fn, **options)


CASES = {
    "npu_dtype_cast one-byte-floats": with_value(
        lambda to: ops.npu_dtype_cast(ones(2), to), torch_npu.hifloat8, f32
    ),
    "npu_dynamic_mx_quant rank": vary(quantize, "shape", (1,) * 7 + (32,), (1,) * 6 + (32,)),
    "npu_dynamic_mx_quant float32": vary(quantize, "block_size", 64, 32, shape=(64,), dtype=f32),
}
MISSING = [(lambda: quantize((32,)), {"A2", "A3", "310P"})]
