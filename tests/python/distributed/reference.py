"""Random calls of every collective, each checked against what one process computes from all ranks' inputs."""

import functools
import random

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from distributed.ranks import device

HALVES = [torch.float16, torch.bfloat16]
COMMON = [torch.float32, *HALVES, torch.int8, torch.int16, torch.int32, torch.int64]
COMBINE = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.AVG: torch.add,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


class Case:
    """Every rank draws the same case from the seed."""

    def __init__(self, group, seed):
        self.group, self.seed, self.random = group, seed, random.Random(seed)
        self.rank, self.ranks = dist.get_rank(group), range(dist.get_world_size(group))
        on_cpu = device().type == "cpu"
        self.dtype = self.random.choice(COMMON + [torch.float64, torch.uint8, torch.bool] * on_cpu)
        ops = list(COMBINE)
        self.op = self.random.choice(ops[:5] if self.dtype.is_floating_point else ops[:4] + ops[5:] * on_cpu)
        self.rows = self.random.choice([0, 1, 2, 11, 700, 9000, 50001])
        self.root = self.random.choice(self.ranks)
        self.strided = on_cpu and self.random.random() < 0.3
        self.async_op = self.random.random() < 0.5

    def uneven(self):
        return [self.random.randint(0, self.rows) for _ in self.ranks]

    def data(self, source, target=0, rows=None):
        generator = torch.Generator().manual_seed(self.seed * 100 + source * 10 + target)
        values = torch.randn(self.rows if rows is None else rows, 3, generator=generator) * 3
        return (values if self.dtype.is_floating_point else values.long()).to(self.dtype)

    def place(self, values):
        return values.t().contiguous().t().clone() if self.strided else values.to(device(), copy=True)

    def blank(self, rows=None):
        return self.place(torch.ones(self.rows if rows is None else rows, 3, dtype=self.dtype))

    def reduced(self, target=0, rows=None):
        parts = [self.data(source, target, rows) for source in self.ranks]
        total = functools.reduce(COMBINE[self.op], [p.float() if self.dtype in HALVES else p for p in parts])
        return (total / len(parts) if self.op == ReduceOp.AVG else total).to(self.dtype)

    def call(self, collective, *arguments, **options):
        work = collective(*arguments, **options, group=self.group, async_op=self.async_op)
        if self.async_op:
            work.wait()


def all_reduce(c):
    tensor = c.place(c.data(c.rank))
    c.call(dist.all_reduce, tensor, c.op)
    return tensor, c.reduced()


def reduce(c):
    tensor = c.place(c.data(c.rank))
    c.call(dist.reduce, tensor, op=c.op, group_dst=c.root)
    return tensor, c.reduced() if c.rank == c.root else c.data(c.rank)


def broadcast(c):
    tensor = c.place(c.data(c.rank))
    c.call(dist.broadcast, tensor, group_src=c.root)
    return tensor, c.data(c.root)


def all_gather(c):
    rows = c.uneven()
    outputs = [c.blank(n) for n in rows]
    c.call(dist.all_gather, outputs, c.place(c.data(c.rank, rows=rows[c.rank])))
    return outputs, [c.data(source, rows=n) for source, n in enumerate(rows)]


def all_gather_into_tensor(c):
    output = c.blank(c.rows * len(c.ranks))
    c.call(dist.all_gather_into_tensor, output, c.place(c.data(c.rank)))
    return output, torch.cat([c.data(source) for source in c.ranks])


def gather(c):
    outputs = [c.blank() for _ in c.ranks] if c.rank == c.root else None
    c.call(
        dist.gather,
        c.place(c.data(c.rank)),
        outputs,
        dst=dist.get_global_rank(c.group or dist.group.WORLD, c.root),
    )
    return outputs, outputs and [c.data(source) for source in c.ranks]


def scatter(c):
    output = c.blank()
    inputs = [c.place(c.data(c.root, target)) for target in c.ranks] if c.rank == c.root else None
    c.call(dist.scatter, output, inputs, group_src=c.root)
    return output, c.data(c.root, c.rank)


def reduce_scatter(c):
    rows = c.uneven()
    output = c.blank(rows[c.rank])
    c.call(dist.reduce_scatter, output, [c.place(c.data(c.rank, *part)) for part in enumerate(rows)], c.op)
    return output, c.reduced(c.rank, rows[c.rank])


def reduce_scatter_tensor(c):
    output, whole = c.blank(), torch.cat([c.data(c.rank, target) for target in c.ranks])
    c.call(dist.reduce_scatter_tensor, output, c.place(whole), c.op)
    return output, c.reduced(c.rank)


def _exchanged(c):
    rows = [c.uneven() for _ in c.ranks]
    sent = [c.data(c.rank, target, rows[c.rank][target]) for target in c.ranks]
    return sent, [c.data(source, c.rank, rows[source][c.rank]) for source in c.ranks]


def all_to_all(c):
    sent, expected = _exchanged(c)
    outputs = [c.blank(len(part)) for part in expected]
    c.call(dist.all_to_all, outputs, [c.place(part) for part in sent])
    return outputs, expected


def all_to_all_single(c):
    sent, expected = _exchanged(c)
    output = c.blank(sum(map(len, expected)))
    c.call(dist.all_to_all_single, output, c.place(torch.cat(sent)), [*map(len, expected)], [*map(len, sent)])
    return output, torch.cat(expected)


def batch_isend_irecv(c):
    sent, expected = _exchanged(c)
    outputs = [c.blank(len(part)) for part in expected]
    batch = [dist.P2POp(dist.irecv, outputs[peer], group=c.group, group_peer=peer) for peer in c.ranks]
    batch += [dist.P2POp(dist.isend, c.place(sent[peer]), group=c.group, group_peer=peer) for peer in c.ranks]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return outputs, expected


OPERATIONS = [
    *(all_reduce, reduce, broadcast, all_gather, all_gather_into_tensor, gather, scatter),
    *(reduce_scatter, reduce_scatter_tensor, all_to_all, all_to_all_single, batch_isend_irecv),
]


def check(operation, seeds, group=None):
    for seed in seeds:
        case = Case(group, seed)
        actual, expected = operation(case)
        where = f"{operation.__name__}, {vars(case)}: "
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False, msg=where.__add__)
