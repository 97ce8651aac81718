import torch

import torch_npu
from fused.calls import vary

# They wait for flags, or for other ranks. test_afd.py crosses them with the options.
UNSAMPLED = [
    *(f"npu::{side}_worker_scheduler{form}" for side in ("attention", "ffn") for form in ("", "_")),
    "npu::npu_attention_to_ffn",
    "npu::npu_attention_worker_combine",
    "npu::npu_ffn_to_attention",
    "npu::npu_ffn_worker_batching",
]


def batch_nothing(experts):
    window = torch.empty(2048, dtype=torch.int8, device="npu")
    holder = torch_npu._afd.create_schedule_context_holder(
        0, 1, 1, 1, 1, 1, 512, 512, window.data_ptr(), 2048
    )
    torch_npu.npu_ffn_worker_batching(holder.get_schedule_context_tensor(), experts, [1, 1, 1, 8])
    torch.npu.synchronize()


CASES = {"npu_ffn_worker_batching counts": vary(batch_nothing, "experts", 8193, 8192)}
ELSEWHERE = ["npu_attention_to_ffn sizes"]
