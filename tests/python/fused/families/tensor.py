import torch

from fused.calls import ones, ops, with_value

OPTIONS = {
    "npu::_npu_dropout": {"p": 0.25},
    "npu::npu_max.dim": {"dim": 1},
    "npu::npu_min.dim": {"dim": 1},
}
SPLITS = {"npu_transpose": (2,), "repeat_interleave_backward_int": (1,)}
# It takes no tensor.
UNSAMPLED = ["npu::npu_dropout_gen_mask"]


def written_by_hand():
    def x():
        return {"input": torch.randn(4, 6)}

    for name, options, shape in [
        ("npu_transpose", {"perm": [1, 0]}, (6, 4)),
        ("npu_reshape", {"shape": [3, 8]}, (3, 8)),
        ("npu_broadcast", {"size": [2, 4, 6]}, (2, 4, 6)),
        ("npu_slice", {"offsets": [1, 2], "size": [2, 3]}, (2, 3)),
        ("npu_indexing", {"begin": [0, 5], "end": [4, 0], "strides": [2, -2]}, (2, 3)),
        ("npu_sort_v2", {}, (4, 6)),
    ]:
        yield name, x() | options
        yield f"{name}.out", x() | options | {"out": torch.zeros(shape)}
    yield "npu_confusion_transpose", x() | {"perm": [1, 0, 2], "shape": [2, 3, 4], "transpose_first": False}
    dropping = {"p": 0.25, "mask": torch.full((16,), 0b10110101, dtype=torch.uint8)}
    yield "npu_dropout_do_mask", x() | dropping
    yield "npu_dropout_backward", {"grad_output": torch.randn(4, 6)} | dropping
    yield "npu_pad", x() | {"paddings": [1, 0, 2]}
    yield "npu_gather_sparse_index", x() | {"index": torch.tensor([[3, 0], [1, 3]])}
    yield (
        "npu_gather_sparse_index_backward",
        {"grad": torch.randn(3, 6), "self_sizes": [4, 6], "index": torch.tensor([3, 0, 3])},
    )
    yield "npu_max.dim", x()
    yield "npu_min.dim", x()
    yield "copy_memory_", x() | {"src": torch.randn(24), "non_blocking": True}
    yield "npu_one_hot", {"input": torch.tensor([2, 0]), "depth": 3}
    ranges = {"start": torch.tensor([[1]]), "end": torch.tensor([[3]]), "value": torch.ones(1)}
    yield "npu_masked_fill_range", x() | ranges | {"axis": 0}
    yield "repeat_interleave_backward_int", x() | {"grad": torch.randn(8, 6), "repeats": 2, "dim": 0}
    counts = torch.tensor([1, 0, 4, 3])
    yield "repeat_interleave_backward_tensor", x() | {"grad": torch.randn(8, 6), "repeats": counts, "dim": 0}
    yield "_npu_dropout_gen_mask.Tensor", x() | {"size": [4, 6], "p": 0.25, "seed": 1, "offset": 0}
    yield "anypu::draw_dropout_bits", {"beside": torch.empty(0), "size": [4, 6], "p": 0.25}


CASES = {
    "npu_indexing masks": with_value(
        lambda mask: ops.npu_indexing(ones(2), [0], [1], [1], shrink_axis_mask=mask), 1, 0
    ),
}
