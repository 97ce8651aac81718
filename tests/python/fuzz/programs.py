"""Seeded random programs that cross the device's features. The CPU and npu must agree exactly.

All tensors are matrices of small numbers. Streams are always ordered correctly, so the sanitizer must stay
quiet and no shuffling may change a value.
"""

import contextlib
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from conformance import test_random_programs

DTYPES = [torch.int64, torch.float32, torch.bfloat16, torch.int32]
VIEWS = [*test_random_programs.VIEWS, lambda x: x[-1:]]


def number_from(y):
    return y.long().sum() % 7


def some_rows(x, y):
    return (torch.arange(0, len(x), 2, device=x.device) + number_from(y)) % len(x)


# None of these makes the host wait, so a graph can hold them.
WRITES = [
    lambda x, y: x.mul_(-1),
    lambda x, y: x.add_(number_from(y)).remainder_(13),
    lambda x, y: x.copy_(y.flatten()[:1].clone()),
    lambda x, y: x.masked_fill_(x > 3, 2),
    lambda x, y: torch.clamp(x.flip(1), -3, 9, out=x),
    lambda x, y: torch._foreach_add_([x, y], 1),
    lambda x, y: x.index_fill_(0, some_rows(x, y), 5),
    lambda x, y: x.index_copy_(0, some_rows(x, y)[:1], x[:1].neg()),
    lambda x, y: x.scatter_(1, (x[:, :1].long() % x.size(1)), 1),
    lambda x, y: x.copy_(x.long() / 7 * 3),
]
RESULTS = [
    lambda x, y: (x[:90, :1] * y[:1, :90].to(x.dtype)) % 11,
    lambda x, y: x.sort(dim=0, stable=True).values,
    lambda x, y: torch.cat([x.flatten(), y.flatten().to(x.dtype)])[None, :9000],
    lambda x, y: torch.flip(x, [1]).roll(1),
    lambda x, y: x[some_rows(x, y)],
    lambda x, y: x.long() / 7,
    lambda x, y: (x[:40, :40].long().float() @ x[:40, :40].long().float().T) % 5,
    lambda x, y: torch.where(x > 2, x, number_from(y).to(x.dtype)),
    lambda x, y: (x if x.is_cpu else x._lazy_clone()).abs(),
]
WAITING = [
    lambda x, y: x[x >= x.max()][None],
    lambda x, y: x.unique()[None],
    lambda x, y: x + number_from(y).item(),
    lambda x, y: x.clone().copy_(x.cpu() + 1, non_blocking=True),
]
LOSSES = [
    lambda w, x: (w * w * x).sum(),
    lambda w, x: (w.relu() + w.T.contiguous().T).mul(x).sum(),
    lambda w, x: checkpoint(lambda v: v.abs() * x, w, use_reentrant=False).sum(),
    lambda w, x: F.embedding(x[:, 0].long() % len(w), w).sum(),
]


def doubled_above(x):
    return torch.where(x > 2, x * 2, x.flip(0) - 1) % 9


def row_totals(x):
    return (x.tril() + torch.arange(x.size(1), device=x.device)).sum(1, keepdim=True) % 7


@functools.cache
def compiled(function, backend):
    return torch.compile(function, backend=backend, dynamic=backend != "npugraphs")


class Run:
    """One execution. Both sides draw the same choices, since those depend on shapes alone."""

    def __init__(self, seed, on_npu, backends):
        self.choose, self.on_npu, self.backends = random.Random(seed), on_npu, backends
        # Each tensor with the index of its device.
        self.live = []
        self.streams = on_npu and [
            [torch.npu.default_stream(i), *(torch.npu.Stream(i) for _ in "ab")] for i in (0, 1)
        ]

    def device(self, home):
        return torch.device("npu", home) if self.on_npu else torch.device("cpu")

    def operands(self):
        """Two tensors of one device, which may be the same, and that device's index."""
        (x, home), (y, other) = self.choose.choice(self.live), self.choose.choice(self.live)
        for tensor in (x, y) if self.on_npu else ():
            tensor.record_stream(torch.npu.current_stream(tensor.device))
        return x, y if other == home else y.to(self.device(home), copy=True), home

    def new(self):
        rows, columns = (self.choose.randint(1, self.choose.choice([4, 100])) for _ in "rc")
        home, modulus, dtype = (
            self.choose.randrange(2),
            self.choose.randint(1, 12),
            self.choose.choice(DTYPES),
        )
        values = torch.arange(rows * columns, device=self.device(home)).view(rows, columns) % modulus
        self.live.append((values.to(dtype), home))

    def view(self):
        x, _, home = self.operands()
        self.live.append((self.choose.choice(VIEWS)(x), home))

    def write(self):
        x, y, _ = self.operands()
        self.choose.choice(WRITES)(x, y)

    def result(self):
        x, y, home = self.operands()
        self.live.append((self.choose.choice(RESULTS + WAITING[:: self.choose.choice([1, 9])])(x, y), home))

    def move(self):
        x, _, home = self.operands()
        self.live.append((x.to(self.device(1 - home), copy=True, non_blocking=True), 1 - home))

    def resize(self):
        x, _, _ = self.operands()
        kept, more = x.numel(), self.choose.randrange(3000)
        if x.is_contiguous():
            x.resize_(1, kept + more)[0, kept:] = 4

    def free(self):
        if len(self.live) > 1:
            del self.live[self.choose.randrange(len(self.live))]

    def flag(self):
        which = self.choose.randrange(3)
        if which == 0:
            torch.set_default_dtype(self.choose.choice([torch.float32, torch.bfloat16]))
        elif which == 1:
            torch._C._set_deterministic_algorithms(self.choose.random() < 0.5, warn_only=True)
        else:
            torch.backends.mkldnn.enabled = self.choose.random() < 0.5

    def switch(self):
        home, stream, current = self.choose.randrange(2), self.choose.randrange(3), self.choose.randrange(2)
        if self.on_npu:
            self.streams[home][stream].wait_stream(torch.npu.current_stream(home))
            torch.npu.set_stream(self.streams[home][stream])
            torch.npu.set_device(current)

    def stall(self):
        home = self.choose.randrange(2)
        if self.on_npu:
            with torch.npu.device(home):
                torch.npu._sleep(300_000)

    def gradient(self):
        x, _, home = self.operands()
        x = x.long().float() % 5
        weight = (x - 2).requires_grad_()
        self.choose.choice(LOSSES)(weight, x).backward()
        self.live.append((weight.grad % 13, home))

    def graph(self):
        x, y, home = self.operands()
        writes = self.choose.choices(WRITES, k=self.choose.randint(1, 3))
        result, replays, changes_flag = (
            self.choose.choice(RESULTS),
            self.choose.randint(1, 3),
            self.choose.random() < 0.2,
        )

        def body():
            for write in writes:
                write(x, y)
            # Whatever it drops, the gradient is its own mask.
            ones = torch.ones(64, device=x.device, requires_grad=True)
            kept = checkpoint(F.dropout, ones, use_reentrant=False)
            return result(x, y), (torch.autograd.grad(kept.sum(), ones)[0] != kept).sum()

        if not self.on_npu:
            outputs = [body() for _ in range(replays)][-1]
        else:
            graph, side = torch.npu.NPUGraph(), torch.npu.Stream(home)
            with torch.npu.stream(side):
                graph.capture_begin()
                try:
                    outputs = body()
                finally:
                    graph.capture_end()
            captured_under = torch.get_default_dtype()
            torch.set_default_dtype(torch.float16 if changes_flag else captured_under)
            for _ in range(replays):
                graph.replay()
            torch.set_default_dtype(captured_under)
        self.live += [(outputs[0].clone(), home), (outputs[1].clone().view(1, 1), home)]

    def compile(self):
        x, _, home = self.operands()
        function, backend = self.choose.choice([doubled_above, row_totals]), self.choose.choice(self.backends)
        rows = 3 if backend == "npugraphs" else self.choose.randint(20, 99)
        x = x.flatten()[torch.arange(rows * 100, device=x.device) % x.numel()].view(rows, 100).long()
        with default_flags():
            self.live.append(((compiled(function, backend) if self.on_npu else function)(x).clone(), home))

    def failure(self):
        """A bad index spoils what is computed from it, and nothing else."""
        x, y, home = self.operands()
        if self.on_npu:
            x.add_(x[torch.full((1,), len(x), device=x.device)])
        if x.untyped_storage() is not y.untyped_storage():
            y.neg_()
        if self.on_npu:
            with pytest.raises(RuntimeError, match="out of bounds"):
                torch.npu.synchronize(home)

    def execute(self):
        common = [
            self.new,
            self.view,
            self.write,
            self.write,
            self.result,
            self.result,
            self.switch,
            self.free,
        ]
        rare = [
            self.move,
            self.resize,
            self.flag,
            self.stall,
            self.gradient,
            self.graph,
            self.compile,
            self.failure,
        ]
        try:
            with default_flags():
                self.new()
                for _ in range(self.choose.randint(10, 40)):
                    self.choose.choice(common * 2 + rare)()
                return [tensor.cpu() for tensor, _ in self.live]
        finally:
            for home in (1, 0) if self.on_npu else ():
                torch.npu.synchronize(home)
                torch.npu.set_stream(self.streams[home][0])
                torch.npu.set_device(home)


@contextlib.contextmanager
def default_flags():
    def set_flags(dtype, deterministic, warns, mkldnn):
        torch.set_default_dtype(dtype)
        torch._C._set_deterministic_algorithms(deterministic, warn_only=warns)
        torch.backends.mkldnn.enabled = mkldnn

    before = (
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.mkldnn.enabled,
    )
    set_flags(torch.float32, False, False, True)
    try:
        yield
    finally:
        set_flags(*before)


def check(seed, backends=("aot_eager",)):
    expected = Run(seed, False, backends).execute()
    try:
        assert_close(Run(seed, True, backends).execute(), expected, rtol=0, atol=0)
    except BaseException as error:
        raise AssertionError(f"program {seed}: {error}") from error
    if seed % 16 == 0:
        torch.npu.empty_cache()
