"""Trains a small character-level transformer on this repository's own text, on one or more Ascend NPUs."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import torch_npu

ROOT = Path(__file__).resolve().parent.parent
CONTEXT = 64
BATCH = 16


class Transformer(nn.Module):
    def __init__(self, width: int = 96, depth: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.token = nn.Embedding(256, width)
        self.position = nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, "relu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.size(1)
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        hidden = self.token(tokens) + self.position.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def read_text() -> torch.Tensor:
    files = [ROOT / "README.md", ROOT / "LICENSE", *sorted(ROOT.glob("docs/*.md"))]
    return torch.tensor(list(b"\n".join(file.read_bytes() for file in files)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch_npu.npu.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(0)
    windows = read_text().unfold(0, CONTEXT + 1, 1)
    model = Transformer().npu()
    if ranks > 1:
        dist.init_process_group("hccl")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    losses = []
    start = time.perf_counter()
    if rank == 0:
        print(f"training on {ranks} x {torch_npu.npu.get_device_name()}")
    for step in range(steps):
        # Every rank draws the same batch, and takes its share of it.
        rows = torch.randint(len(windows), (BATCH,))[rank::ranks]
        batch = windows[rows].pin_memory().npu(non_blocking=True)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if step % 50 == 0 and rank == 0:
            print(f"step {step:3} of {steps}, at {loss.item():.3f}", flush=True)
    torch_npu.npu.synchronize()
    seconds = time.perf_counter() - start

    history = torch.stack(losses)
    if ranks > 1:
        dist.all_reduce(history, dist.ReduceOp.AVG)
        dist.destroy_process_group()
    if rank > 0:
        return
    print(f"loss: {history[0].item():.3f} -> {history[-10:].mean().item():.3f}")
    print(f"speed: {steps * BATCH * CONTEXT / seconds:,.0f} tokens/s")
    print(f"peak device memory: {torch_npu.npu.max_memory_allocated() / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
