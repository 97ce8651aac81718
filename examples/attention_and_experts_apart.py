"""Runs attention on one rank and the experts on another, and compares with one device doing both.

anypu run --chip A3 --nproc 2 examples/attention_and_experts_apart.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import torch_npu

FFN_RANK, ATTENTION_RANK = 0, 1
LAYERS, MICRO_BATCHES, TOKENS, WIDTH = 3, 2, 8, 1024
EXPERTS, CHOICES = 4, 2
# Each token also goes to one shared expert, which comes last.
COPIES = CHOICES + 1
WINDOW_BYTES = 1 << 20


class Model:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.inputs = torch.randn(MICRO_BATCHES, TOKENS, WIDTH).half().npu()
        self.router = (torch.randn(WIDTH, EXPERTS) / 32).half().npu()
        self.up = (torch.randn(EXPERTS + 1, WIDTH, 64) / 32).half().npu()
        self.down = (torch.randn(EXPERTS + 1, 32, WIDTH) / 8).half().npu()

    def attend(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the tokens, and the weights and numbers of their experts."""
        heads = x.view(1, TOKENS, 8, -1).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(
            1, 2
        ).reshape_as(x)
        x = F.rms_norm(x, [WIDTH])
        weights, experts = (x @ self.router).float().softmax(-1).topk(CHOICES)
        return x, weights, experts

    def on_one_device(self, x: Tensor) -> Tensor:
        for _ in range(LAYERS):
            x, weights, experts = self.attend(x)
            answers = (torch_npu.npu_swiglu(x @ self.up) @ self.down).transpose(0, 1).float()
            chosen = answers.gather(1, experts[..., None].expand(-1, -1, WIDTH))
            x = x + ((chosen * weights[..., None]).sum(1) + answers[:, EXPERTS]).half()
        return x


def serve_experts(model: Model, context: Tensor, group: str) -> None:
    for _ in range(LAYERS * MICRO_BATCHES):
        torch_npu.ffn_worker_scheduler_(context)
        x, groups, *places, _, count = torch_npu.npu_ffn_worker_batching(
            context, EXPERTS + 1, [1, TOKENS, COPIES, WIDTH]
        )
        sizes = groups.new_zeros(EXPERTS + 1).index_add_(0, groups[:, 0], groups[:, 1])
        by_expert = {"group_list": sizes, "group_list_type": 1, "group_type": 0, "split_item": 2}
        (x,) = torch_npu.npu_grouped_matmul([x], [model.up], **by_expert)
        (x,) = torch_npu.npu_grouped_matmul([torch_npu.npu_swiglu(x)], [model.down], **by_expert)
        slots = [MICRO_BATCHES, TOKENS, COPIES]
        rank_of_session = torch.tensor([ATTENTION_RANK], dtype=torch.int32).npu()
        torch_npu.npu_ffn_to_attention(
            x, *places, count, group, 2, slots, [*slots, WIDTH], attn_rank_table=rank_of_session
        )


def run_attention(model: Model, context: Tensor, group: str) -> list[Tensor]:
    def number(value: int) -> Tensor:
        return torch.tensor([value], dtype=torch.int32).npu()

    # For each expert: on how many ranks it lives, and then each rank with the expert's number there.
    table = torch.tensor([[[1, FFN_RANK, expert] for expert in range(EXPERTS + 1)]], dtype=torch.int32).npu()
    slots = [MICRO_BATCHES, TOKENS, COPIES]
    shapes = [1, MICRO_BATCHES, 2 + TOKENS * COPIES], [1, *slots, WIDTH], slots
    batches = list(model.inputs)
    for _ in range(LAYERS):
        # The experts work on one micro batch while attention runs on the next.
        sent = []
        for index, batch in enumerate(batches):
            x, weights, experts = model.attend(batch)
            ids = number(0), number(index), number(0)
            torch_npu.npu_attention_to_ffn(
                x[None], *ids, experts[None].int(), table, group, 2, *shapes, EXPERTS
            )
            sent.append((x, weights))
        for index, (x, weights) in enumerate(sent):
            torch_npu.attention_worker_scheduler_(context)
            batches[index] = x + torch_npu.npu_attention_worker_combine(context, weights, number(0), WIDTH)[0]
    return batches


def main() -> None:
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    rank = dist.get_rank()
    backend = dist.group.WORLD._get_backend(torch.device("npu"))
    backend._window_register_and_exchange(WINDOW_BYTES, [1 - rank])
    window = backend._get_window_mem().data_ptr(), WINDOW_BYTES
    mode, sizes = int(rank == ATTENTION_RANK), (1, MICRO_BATCHES, TOKENS, COPIES, EXPERTS + 1)
    holder = torch_npu._afd.create_schedule_context_holder(
        mode, *sizes, 2 * WIDTH, 2 * WIDTH, *window, *window
    )
    # No rank may send before both have cleared their flags.
    dist.barrier()

    model, context, group = Model(), holder.get_schedule_context_tensor(), backend.get_hccl_comm_name(rank)
    if rank == FFN_RANK:
        serve_experts(model, context, group)
    else:
        apart = torch.stack(run_attention(model, context, group))
        together = torch.stack([model.on_one_device(batch) for batch in model.inputs])
        torch.testing.assert_close(apart, together, rtol=0, atol=0.02)
        print(f"Two ranks match one device. The largest difference is {(apart - together).abs().max():.4f}.")
    torch.npu.synchronize()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
