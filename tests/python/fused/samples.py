"""Valid calls of every operator, and mistakes in them. Contracts give most; the others stand here."""

import contextlib
import re
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from anypu._integration.vendor_ops import offered, operator_of
from anypu._native import C
from fused.checking import on_npu

GROUP = "samples"
ADAM = {"beta1_power": 0.9, "beta2_power": 0.9, "lr": 0.1, "beta1": 0.9, "beta2": 0.9, "epsilon": 1e-8}

# What a contract leaves open: options without a default, and sizes that a check restricts.
OPTIONS = {
    "npu::dropout_with_byte_mask": {"p": 0.5, "train": False},
    "npu::npu_apply_adam.out": ADAM | {"use_locking": False, "use_nesterov": False},
    "npu::npu_apply_adam_w.out": ADAM | {"weight_decay": 0.1, "max_grad_norm": None, "maximize": False},
    "npu::npu_mm_all_reduce_base": {"hcom": GROUP},
    "npu::npu_moe_init_routing_v2": {"expert_num": 9},
    "anypu::dropout_attention": {"dropout": 0.3, "causal": True, "scale": 0.5},
    "anypu::dropout_attention_backward": {"dropout": 0.3, "causal": False, "scale": 0.5},
}
SIZES = {
    "npu::npu_moe_token_permute": {"choices": 2},
    "npu::npu_moe_token_unpermute": {"rows": 12},
    "npu::npu_scatter_pa_kv_cache": {
        "heads": 2,
        "width": 8,
        "value_width": 12,
        "pieces": 2,
        "value_pieces": 3,
    }
    | {"piece": 8},
    "npu::npu_sign_bits_pack": {"signs": 32},
    "anypu::dropout_attention": {"key_heads": 2},
    "anypu::dropout_attention_backward": {"key_heads": 2},
}
# They only raise.
WITHOUT_STATE = {"npu::npu_apply_adam", "npu::npu_apply_adam_w"}


class Sample(NamedTuple):
    overload: object
    # With CPU tensors.
    arguments: dict
    mistakes: tuple = ()

    @property
    def name(self):
        return self.overload.name.removeprefix("npu::")

    @property
    def operator(self):
        return operator_of(self.overload.name)

    def on_npu(self):
        return on_npu(self.arguments) | {name: self.arguments[name] for name in self.overload.on_host}

    def outcome(self, arguments, operator=None):
        """The tensors that a call returns and changes, and the gradients of its arguments."""
        results = tree_leaves((operator or self.operator)(**arguments))
        results = [result for result in results if isinstance(result, torch.Tensor)]
        results += tree_leaves([arguments[name] for name in self.overload.written])
        if differentiable := [result for result in results if result.requires_grad]:
            leaves = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
            grads = [result.detach().cos() for result in differentiable]
            results += torch.autograd.grad(differentiable, leaves, grads)
        return [result.detach() for result in results]


def written_by_hand():
    """Operators whose results follow from more than a contract can say."""
    r = torch.randn
    grouping = {"group_list": torch.tensor([1, 4]), "split_item": 2, "group_type": 0}
    yield "npu_grouped_matmul", {"x": [r(4, 6)], "weight": [r(2, 6, 8)]} | grouping
    yield "npu_grouped_matmul", {"x": [r(6, 4)], "weight": [r(4, 8)]} | grouping | {"group_type": 2}
    yield "npu_grouped_matmul.List", {"x": [r(4, 6), r(2, 4)], "weight": [r(6, 8), r(4, 2)]}
    yield "npu_grouped_matmul.List", {"x": [r(4, 6)], "weight": [r(2, 6, 8)], "group_list": [1, 4]}

    yield "npu_dtype_cast", {"input": r(4, 8), "dtype": torch.float16}

    heads = {"query": r(2, 6, 4, 8), "key": r(2, 6, 2, 8), "value": r(2, 6, 2, 8)}
    causal = {"atten_mask": torch.ones(6, 6, dtype=torch.bool).triu(1), "scale": 0.5}
    yield "npu_fusion_attention", heads | {"head_num": 4, "input_layout": "BSND"} | causal
    given = {name: r(6, 2, 8) for name in ("query", "key", "value", "dy", "attention_in")}
    given |= {name: torch.rand(2, 4, 6, 8) + 3 for name in ("softmax_max", "softmax_sum")}
    given |= {"head_num": 4, "input_layout": "SBH", "pse": r(1, 4, 6, 6), "sink": r(4)}
    yield "npu_fusion_attention_grad", given

    paged = {"query": r(4, 4, 8), "key": r(4, 8, 16), "value": r(4, 8, 16), "input_layout": "TND"}
    paged |= {"block_table": torch.tensor([[2, 0], [1, -1]]).int(), "block_size": 8}
    paged |= {"actual_seq_lengths": [3, 4], "actual_seq_lengths_kv": [11, 5]}
    paged |= {"num_heads": 4, "num_key_value_heads": 2, "softmax_lse_flag": True}
    yield "npu_fused_infer_attention_score", paged
    yield "npu_fused_infer_attention_score.out", paged | {"out": [r(4, 4, 8), r(4, 4, 1)]}


def with_values(value):
    def fill(like):
        if like.is_floating_point() or like.is_complex():
            return (torch.rand(like.shape) + 0.1).to(like.dtype)
        # All different, and in range for any list that is at least as long.
        return torch.randperm(like.numel()).view(like.shape).to(like.dtype)

    return tree_map_only(torch.Tensor, fill, value)


def with_gradients(overload, arguments):
    towards = re.findall(r"\w+", (overload.gradient or "").rpartition("->")[2])
    if overload.is_composed:
        towards = ["input"]
    # That form of the rotation has none.
    for name in arguments.keys() & towards if arguments.get("rotate") is None else ():
        tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, arguments[name])
    return arguments


def samples_of(overloads):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        by_hand, samples = list(written_by_hand()), []
        for overload in overloads:
            calls = [(arguments, []) for name, arguments in by_hand if overload.name == f"npu::{name}"]
            calls = calls or with_values(overload.samples(SIZES.get(overload.name, {})))
            for arguments, mistakes in calls:
                arguments = OPTIONS.get(overload.name, {}) | arguments
                samples.append(Sample(overload, with_gradients(overload, arguments), tuple(mistakes)))
        return samples


@contextlib.contextmanager
def group_of_one():
    """The communicator that the samples name."""
    backend = C.distributed.ProcessGroupHCCL
    options = backend.Options()
    options.hccl_config = {"group_name": GROUP}
    group = backend(dist.HashStore(), 0, 1, options)
    assert group.get_hccl_comm_name(0) == GROUP
    yield
    torch.npu.synchronize()


SAMPLES = samples_of(overload for overload in offered() if overload.name not in WITHOUT_STATE)
NAMES = [sample.name for sample in SAMPLES]
