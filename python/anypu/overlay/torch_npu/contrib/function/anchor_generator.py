from collections.abc import Sequence

import torch


def box_dtype_check(box: torch.Tensor) -> torch.Tensor:
    """As with the vendor, float16 is widened too."""
    return box.float()


def npu_single_level_responsible_flags(
    featmap_size: Sequence[int], gt_bboxes: torch.Tensor, stride: Sequence[int], num_base_anchors: int
) -> torch.Tensor:
    """Flags the anchors of each cell that holds the centre of a box."""
    boxes = box_dtype_check(gt_bboxes)
    return torch.ops.npu.npu_anchor_response_flags(boxes, featmap_size, stride, num_base_anchors)
