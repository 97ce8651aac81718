"""Small jobs whose larger tensors pass the size that a dry run computes. Each returns its step."""

import gc
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH, LENGTH, BATCH = 2304, 128, 32, 4


class Block(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 36 * WIDTH), nn.Linear(36 * WIDTH, WIDTH)
        self.recomputes = recomputes

    def mix(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + F.dropout(self.down(F.silu(self.up(x))), 0.1)

    def forward(self, x):
        return checkpoint(self.mix, x, use_reentrant=False) if self.recomputes else self.mix(x)


class Experts(nn.Module):
    """As transformers writes them, with a mask for each expert."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 8)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 18 * WIDTH), nn.SiLU(), nn.Linear(18 * WIDTH, WIDTH))
            for _ in range(4 * 2)
        )

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        masks, mixed = F.one_hot(chosen, 8).permute(2, 1, 0), torch.zeros_like(tokens)
        for number in masks.sum((1, 2)).nonzero().flatten().tolist():
            choice, rows = torch.where(masks[number])
            mixed.index_add_(0, rows, self.experts[number](tokens[rows]) * weights[rows, choice, None])
        return x + mixed.view_as(x)


def transformer(*blocks):
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)).npu()


def loss_of(logits, words):
    return F.cross_entropy(logits.flatten(0, 1).float(), words.flatten())


def trainer(model, dtype=None):
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("npu", init_scale=256, enabled=dtype == torch.half)

    def step():
        words = torch.randint(WORDS, (BATCH, LENGTH)).npu()
        with torch.autocast("npu", dtype, enabled=dtype is not None):
            loss = loss_of(model(words), words)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        for group in by_kind(model.parameters()):
            nn.utils.clip_grad_norm_(group, 1, error_if_nonfinite=True)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert torch.isfinite(loss) and loss.item() > 0 and optimizer.state

    return step


def by_kind(parameters):
    parameters = list(parameters)
    return [[p for p in parameters if type(p) is kind] for kind in dict.fromkeys(map(type, parameters))]


def plain():
    return trainer(transformer(Block()))


def autocast():
    return trainer(transformer(Block()), torch.half)


def checkpointing():
    return trainer(transformer(Block(True), Block(True)), torch.bfloat16)


def experts():
    return trainer(transformer(Experts()))


def ddp():
    return trainer(nn.parallel.DistributedDataParallel(transformer(Block()), bucket_cap_mb=2))


def fsdp2():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = transformer(Block(), Block(True))
    for part in (*model[1:-1], model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float))
    return trainer(model)


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"1.up": ColwiseParallel(), "1.down": RowwiseParallel()}
    model = parallelize_module(transformer(Block()), init_device_mesh("npu", (dist.get_world_size(),)), plan)
    steps = [torch.optim.AdamW(group) for group in by_kind(model.parameters())]

    def step():
        words = torch.randint(WORDS, (BATCH, LENGTH)).npu()
        loss_of(model(words), words).backward()
        for optimizer in steps:
            optimizer.step(), optimizer.zero_grad()

    return step


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    part = transformer(Block(), Block())[2 * rank :][:2]
    device = torch.device("npu", rank)
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, device), 2, loss_of)
    optimizer = torch.optim.AdamW(part.parameters())

    def step():
        words = torch.randint(WORDS, (BATCH, LENGTH)).npu()
        schedule.step(target=words) if rank else schedule.step(words)
        optimizer.step(), optimizer.zero_grad()

    return step


def trace_of(name, steps=2):
    """What the job asks of the allocator, in order, and its peak."""
    torch.manual_seed(0)
    gc.collect(), gc.disable()
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    torch.npu.memory._record_memory_history(context=None)
    # Autograd's own thread would let go of its last tensors while the program already goes on.
    with torch.autograd.set_multithreading_enabled(False):
        step = globals()[name]()
        for _ in range(steps):
            step()
    torch.npu.synchronize()
    trace = torch.npu.memory._snapshot()["device_traces"][torch.npu.current_device()]
    torch.npu.memory._record_memory_history(None)
    gc.enable()
    steps = [
        (each["action"], each["size"]) for each in trace if each["action"] in ("alloc", "free_requested")
    ]
    # Autocast empties its cache in the order of a hash of addresses.
    runs = itertools.groupby(steps, key=lambda step: step[0])
    requests = [step for action, run in runs for step in (run if action == "alloc" else sorted(run))]
    return requests, torch.npu.max_memory_allocated() - before
