"""Deprecated ways to call the operators that measure how boxes overlap."""

import torch
from torch import Tensor

from .._checks import require, warn_deprecated


def npu_iou(
    boxes1: Tensor,
    boxes2: Tensor,
    mode: str = "ptiou",
    is_normalized: bool = False,
    normalized_scale: float = 100.0,
) -> Tensor:
    """A row for each of the first boxes, and a column for each of the second."""
    warn_deprecated("npu_iou", "torch_npu.npu_iou or torch_npu.npu_ptiou")
    require(mode in ("iou", "ptiou"), f"Expected mode in [iou, ptiou], not {mode!r}")
    scale = normalized_scale if is_normalized else 1
    return getattr(torch.ops.npu, f"npu_{mode}")(boxes2.float() * scale, boxes1.float() * scale)


npu_ptiou = npu_iou


def npu_giou(boxes1: Tensor, boxes2: Tensor, is_permuted: bool = True) -> Tensor:
    """Pairs of centres and sizes, as rows if `is_permuted`, and otherwise as columns."""
    warn_deprecated("npu_giou", "torch_npu.npu_giou")
    require(
        boxes1.shape == boxes2.shape,
        f"Expected one shape, but got {list(boxes1.shape)} and {list(boxes2.shape)}",
    )
    columns = (each.float().T if is_permuted else each.float() for each in (boxes1, boxes2))
    return torch.ops.npu.npu_giou(*columns, True, False)


def npu_diou(
    boxes1: Tensor, boxes2: Tensor, trans: bool = True, is_cross: bool = False, mode: int = 0
) -> Tensor:
    warn_deprecated("npu_diou", "torch_npu.npu_diou")
    return torch.ops.npu.npu_diou(boxes1, boxes2, trans, is_cross, mode)


def npu_ciou(
    boxes1: Tensor, boxes2: Tensor, trans: bool = True, is_cross: bool = False, mode: int = 0
) -> Tensor:
    warn_deprecated("npu_ciou", "torch_npu.npu_ciou")
    return torch.ops.npu.npu_ciou(boxes1, boxes2, trans, is_cross, mode, True)
