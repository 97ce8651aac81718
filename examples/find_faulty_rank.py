"""Corrupts one gradient on rank 1, and lets rank 0 name it. Run it with `anypu run --nproc 2`."""

import torch
from torch import nn

import anypu


def main() -> None:
    anypu.dist.init()
    device = anypu.device()
    torch.manual_seed(anypu.dist.rank())
    layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    monitor = anypu.GradientMonitor(model, strikes_num=1, grad_sample_interval=1)

    for step in range(21):
        batch = torch.randn(16, 32, device=device)
        loss = (model(batch) - batch[:, :1]).square().mean()
        if step == 20 and anypu.dist.rank() == 1:
            anypu.npu.inject_fault("bit_flip", "mm", after=1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # By now every rank holds the bad weights, but only one computed the bad gradient.
    monitor.flush()
    anypu.dist.barrier()
    monitor.close()
    if anypu.dist.rank() == 0:
        print("Suspect ranks:", sorted({anomaly.rank for anomaly in monitor.anomalies}))
    anypu.dist.shutdown()


if __name__ == "__main__":
    main()
