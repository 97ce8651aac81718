"""Runs every sample in each way that this process's options allow, and saves what came out."""

import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fused import table
from fused.samples import SAMPLES, group_of_one

# A card's kernels refuse their samples, which are small, in float32, not in tiles or on one rank.
ONLY_WITHOUT_A_CARD = {
    "npu_all_gather_base_mm",
    "npu_all_gather_quant_mm",
    "npu_all_to_all_matmul",
    "npu_all_to_all_quant_matmul",
    "npu_alltoallv_quant_gmm",
    "npu_apply_rotary_pos_emb",
    "npu_dual_level_quant_matmul",
    "npu_dynamic_block_quant",
    "npu_fused_infer_attention_score_v2",
    "npu_fused_infer_attention_score_v2.out",
    "npu_interleave_rope",
    "npu_matmul_all_to_all",
    "npu_mm_reduce_scatter_base",
    "npu_moe_distribute_dispatch_v2",
    "npu_prompt_flash_attention",
    "npu_quant_gmm_alltoallv",
    "npu_quant_matmul_all_to_all",
    "npu_quant_matmul_reduce_sum",
    "npu_quant_mm_reduce_scatter",
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz",
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz_tensor_list",
}


def series_for(sample):
    """The default chip gets all that it can run."""
    row = table.ROWS[sample.overload.name]
    if sample.name in ONLY_WITHOUT_A_CARD:
        return "generic"
    return "A2" if row["elsewhere"] != "raise" or "A2" in row["chips"].split(",") else "950"


def samples_for(series):
    return [sample for sample in SAMPLES if series_for(sample) == series]


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and value.is_npu]


def eager(sample):
    arguments = sample.on_npu()
    torch.manual_seed(1)
    return sample.outcome(arguments)


def captured(sample):
    """The graph is recorded on zeros, so only its replay can give the right values."""
    arguments, graph = sample.on_npu(), torch.npu.NPUGraph()
    with torch.no_grad():
        values = [x.clone() for x in tensors_in(arguments)]
        torch._foreach_zero_(tensors_in(arguments))
    with torch.npu.graph(graph):
        outcome = sample.outcome(arguments)
    with torch.no_grad():
        torch._foreach_copy_(tensors_in(arguments), values)
    torch.manual_seed(1)
    graph.replay()
    torch.npu.synchronize()
    return outcome


def compiled(sample):
    operator, arguments = sample.operator, sample.on_npu()
    torch.compiler.reset()
    torch.manual_seed(1)
    # For a composed operator Inductor would only build kernels of PyTorch's operators, which takes seconds.
    backend = "aot_eager" if sample.overload.is_composed else "inductor"
    function = torch.compile(lambda **given: operator(**given), fullgraph=True, backend=backend)
    return sample.outcome(arguments, function)


def watched(sample):
    """The sanitizer must see each tensor that the operator reads, writes and returns."""
    arguments, side = sample.on_npu(), torch.npu.Stream()
    torch.npu.synchronize()
    torch.manual_seed(1)
    with torch.npu.stream(side), torch.no_grad():
        results = tensors_in(sample.operator(**arguments))
    written = tensors_in([arguments[name] for name in sample.overload.written])
    # A composed operator is whatever it calls.
    launch = "" if sample.overload.is_composed else sample.overload.name.partition(".")[0]
    for tensor in filter(torch.numel, results + written):
        with pytest.raises(RuntimeError, match=f"(?s)Stream race.*written by {launch}"):
            tensor.detach().clone().sum().item()
    for tensor in filter(torch.numel, tensors_in(arguments)):
        if not any(tensor is other for other in written):
            tensor.detach().clone()
        with pytest.raises(RuntimeError, match=f"(?s)Stream race.* by {launch}"):
            tensor.detach().zero_().sum().item()
    torch.npu.synchronize()
    return eager(sample)


def outcomes(way, samples):
    found = []
    for sample in samples:
        try:
            found.append([tensor.cpu() for tensor in way(sample)])
        except BaseException as error:
            raise AssertionError(f"{sample.name} failed when {way.__name__}") from error
    return found


def main(path, series, *ways):
    with group_of_one():
        torch.save({way: outcomes(globals()[way], samples_for(series)) for way in ways}, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
