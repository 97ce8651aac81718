"""Fits y = 3x under Hugging Face Accelerate."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = torch.nn.Linear(1, 1, bias=False)
batches = torch.utils.data.DataLoader(torch.linspace(-2, 2, 160)[:, None], batch_size=4, shuffle=True)
wrapped, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.2), batches)
for x in batches:
    accelerator.backward((wrapped(x) - 3 * x).square().mean())
    optimizer.step()
    optimizer.zero_grad()
report = {"type": accelerator.distributed_type.value, "weight": model.weight.item()}
Path(sys.argv[1], f"{accelerator.process_index}.json").write_text(json.dumps(report))
accelerator.end_training()
