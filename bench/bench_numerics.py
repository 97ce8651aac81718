"""HiFloat8, check_matmul and the gradient monitor against their peers. --faults gives detection rates."""

import importlib.util
import math
import random
import sys
import time
from collections.abc import Callable

import torch

import anypu
from anypu import hifloat8
from anypu._native import C

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ELEMENTS = 1 << 20
FLIPS = 50
CLEAN_PRODUCTS = 10_000


def compare(name: str, ours: Callable[[], object], peer: Callable[[], object], rounds: int = 9) -> None:
    def cost(work: Callable[[], object]) -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    mine, theirs = map(min, zip(*[(cost(ours), cost(peer)) for _ in range(rounds)], strict=True))
    print(f"{name:<52}{mine * 1e3:9.3f}{theirs * 1e3:9.3f}{mine / theirs:8.3f}", flush=True)


def speed() -> None:
    print(f"{'One core, least CPU time in ms':<52}{'anypu':>9}{'peer':>9}{'ratio':>8}")
    x = torch.randn(ELEMENTS)
    codes, e4m3 = hifloat8.encode(x), x.to(torch.float8_e4m3fn)
    if importlib.util.find_spec("en_dtypes"):
        from en_dtypes import hifloat8 as outside

        compare("encode float32 / en-dtypes", lambda: hifloat8.encode(x), lambda: x.numpy().astype(outside))
    compare("encode float32, hybrid / e4m3", lambda: hifloat8.encode(x, "hybrid"), lambda: x.to(e4m3.dtype))
    for dtype in DTYPES:
        y, name = x.to(dtype), str(dtype).removeprefix("torch.")
        compare(f"encode {name} / e4m3", lambda y=y: hifloat8.encode(y), lambda y=y: y.to(e4m3.dtype))
        compare(
            f"decode {name} / e4m3", lambda d=dtype: hifloat8.decode(codes, d), lambda d=dtype: e4m3.to(d)
        )

    a, b = torch.randn(2, 2048, 2048)
    c = a @ b
    compare("check_matmul / the 2048³ float32 product", lambda: anypu.check_matmul(a, b, c), lambda: a @ b, 3)

    # The difference of two whole steps would drown in noise, so the monitor's own calls are timed.
    model = torch.nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True)
    batch, spent = torch.randn(8, 128, 256), [0.0]

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            start = time.process_time()
            method(*arguments)
            spent[0] += time.process_time() - start

        return call

    class Timed(anypu.GradientMonitor):
        _sample = timed(anypu.GradientMonitor._sample)
        _end_pass = timed(anypu.GradientMonitor._end_pass)

    Timed(model)
    model(batch).square().mean().backward()
    spent[0], start = 0.0, time.process_time()
    for _ in range(10):
        model(batch).square().mean().backward()
    rest = time.process_time() - start - spent[0]
    print(
        f"{'monitor / a transformer layer step':<52}"
        f"{spent[0] * 100:9.3f}{rest * 100:9.3f}{spent[0] / rest:8.3f}"
    )


def detection() -> None:
    torch.manual_seed(0)
    generator = random.Random(0)
    print(f"Flips found, in % of {FLIPS} a bit, in a 64³ product: check_matmul / matmul_checksum")
    print("| Bit | float32 | float16 | bfloat16 |\n|---|---|---|---|")
    cells, missed = [[""] * 3 for _ in range(32)], 0
    for column, dtype in enumerate(DTYPES):
        a, b = torch.randn(2, 64, 64, dtype=dtype)
        c = a @ b
        for bit in range(8 * dtype.itemsize):
            ours = theirs = 0
            for _ in range(FLIPS):
                bad = c.clone()
                bad.view(torch.uint8).view(-1)[generator.randrange(c.numel()) * c.itemsize + bit // 8] ^= (
                    1 << bit % 8
                )
                found, vendor = (
                    not anypu.check_matmul(a, b, bad).ok,
                    bool(C.numerics.matmul_checksum(a, b, bad)),
                )
                ours, theirs, missed = ours + found, theirs + vendor, missed + (vendor and not found)
            cells[bit][column] = f"{100 * ours // FLIPS} / {100 * theirs // FLIPS}"
    for bit in reversed(range(32)):
        print(f"| {bit} | {' | '.join(cells[bit])} |")
    print(f"Found by matmul_checksum alone: {missed}", flush=True)

    alarms = 0
    for _ in range(CLEAN_PRODUCTS):
        m, n = (int(2 ** generator.uniform(0, 6)) for _ in range(2))
        k, dtype = int(2 ** generator.uniform(0, 11)), generator.choice(DTYPES)
        make = generator.choice(
            [torch.randn, torch.rand, torch.ones, lambda *size: torch.randn(size).mul(2).exp()]
        )
        reach = math.log10(torch.finfo(dtype).max) / 2
        a, b = ((make(rows, k) * 10 ** generator.uniform(-reach, reach)).to(dtype) for rows in (m, n))
        alarms += not anypu.check_matmul(a, b.t(), a @ b.t()).ok
    print(f"False alarms in {CLEAN_PRODUCTS} clean products: {alarms}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    detection() if "--faults" in sys.argv else speed()
