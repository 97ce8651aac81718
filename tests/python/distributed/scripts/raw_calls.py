"""The calls that frameworks' device helpers make."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

assert torch.npu.is_available()

import torch_npu  # noqa: E402, F401

torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
stream, event = torch.npu.Stream(device=None, priority=0), torch.npu.Event(blocking=True)
with torch.npu.stream(stream):
    mine = torch.full((2, 3), dist.get_rank(), device="npu")
    gathered = mine.new_empty(dist.get_world_size() * mine.numel())
    dist.all_gather_into_tensor(gathered, mine)
    event.record()
event.synchronize()
report = {"device": str(gathered.device), "gathered": gathered.tolist()}
Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(report))
dist.destroy_process_group()
