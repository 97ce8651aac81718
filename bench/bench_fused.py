"""The vendor's operators on `npu` against eager PyTorch on the CPU, forward plus backward.

Arguments select cases by a part of their name.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import anypu.npu

anypu.npu.enable()

import torch_npu  # noqa: E402

TURNS = 11
TURN_SECONDS = 0.1
CAUSAL = {"atten_mask": torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1), "sparse_mode": 3}


class Case(NamedTuple):
    eager: Callable[..., Tensor]
    fused: Callable[..., Tensor]
    learned: list[tuple[int, ...]]
    fixed: tuple[tuple[int, ...], ...] = ()


def rms_norm(x: Tensor, gamma: Tensor) -> Tensor:
    wide = x.float()
    return gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def attention(batch: int, length: int, key_heads: int, causal: bool) -> Case:
    options = CAUSAL if causal else {}
    return Case(
        lambda *inputs: F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True),
        lambda *inputs: torch_npu.npu_fusion_attention(*inputs, 8, "BNSD", scale=0.125, **options)[0],
        [(batch, heads, length, 64) for heads in (8, key_heads, key_heads)],
    )


CASES = {
    "rms_norm 2048 x 1024": Case(rms_norm, lambda *x: torch_npu.npu_rms_norm(*x)[0], [(2048, 1024), (1024,)]),
    "rotary 2 x 16 x 512 x 128": Case(
        rotary, torch_npu.npu_rotary_mul, [(2, 16, 512, 128)], ((1, 1, 512, 128),) * 2
    ),
    "swiglu 1024 x 4096": Case(swiglu, torch_npu.npu_swiglu, [(1024, 4096)]),
    "attention 8 x 128, causal": attention(8, 128, 8, causal=True),
    "attention 1024": attention(1, 1024, 8, causal=False),
    "attention 1024, causal, GQA": attention(1, 1024, 2, causal=True),
}


def timer(
    function: Callable[..., Tensor], case: Case, dtype: torch.dtype, device: str
) -> Callable[[], float]:
    learned = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in case.learned]
    inputs = learned + [torch.rand(shape, dtype=dtype, device=device) for shape in case.fixed]
    grad = torch.randn_like(function(*inputs))
    seconds = TURN_SECONDS

    def time_turn() -> float:
        nonlocal seconds
        # Lets the other side's OpenMP threads stop spinning.
        time.sleep(0.03)
        count = max(1, round(TURN_SECONDS / seconds))
        start = time.perf_counter()
        for _ in range(count):
            torch.autograd.grad(function(*inputs), learned, grad)
        torch.npu.synchronize()
        seconds = (time.perf_counter() - start) / count
        return seconds

    return time_turn


def main(wanted: list[str]) -> None:
    print(f"\n{'fused on npu against eager on the CPU':40}{'cpu ms':>10}{'npu ms':>10}{'time':>8}")
    for name, case in CASES.items():
        if wanted and not any(part in name for part in wanted):
            continue
        for dtype in (torch.float32, torch.bfloat16):
            sides = timer(case.eager, case, dtype, "cpu"), timer(case.fused, case, dtype, "npu")
            turns = [[side() for side in sides] for _ in range(1 + TURNS)][1:]
            cpu, npu = (statistics.median(times) * 1e3 for times in zip(*turns, strict=True))
            ratio = statistics.median(mine / theirs for theirs, mine in turns)
            print(f"{name:30}{str(dtype)[6:]:10}{cpu:10.2f}{npu:10.2f}{ratio:8.2f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
