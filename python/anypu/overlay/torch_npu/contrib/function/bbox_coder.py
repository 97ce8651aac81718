"""Boxes as offsets from anchors, in float32."""

from collections.abc import Sequence

import torch

from .._checks import require

_Four = Sequence[float] | None


def _paired(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    fits = len(first) == len(second) and first.size(-1) == second.size(-1) == 4
    require(
        fits, f"Expected two lists of as many boxes, but got {list(first.shape)} and {list(second.shape)}"
    )
    return first.float(), second.float()


def _moments(means: _Four, stds: _Four) -> list[float]:
    return [*([0.0] * 4 if means is None else means[:4]), *([1.0] * 4 if stds is None else stds[:4])]


def npu_bbox_coder_encode_yolo(
    bboxes: torch.Tensor, gt_bboxes: torch.Tensor, stride: torch.Tensor
) -> torch.Tensor:
    return torch.ops.npu.npu_yolo_boxes_encode(*_paired(bboxes, gt_bboxes), stride.int())


def npu_bbox_coder_encode_xyxy2xywh(
    bboxes: torch.Tensor,
    gt_bboxes: torch.Tensor,
    means: _Four = None,
    stds: _Four = None,
    is_normalized: bool = False,
    normalized_scale: float = 10000.0,
) -> torch.Tensor:
    boxes = (each * normalized_scale if is_normalized else each for each in _paired(bboxes, gt_bboxes))
    return torch.ops.npu.npu_bounding_box_encode(*boxes, *_moments(means, stds))


def npu_bbox_coder_decode_xywh2xyxy(
    bboxes: torch.Tensor,
    pred_bboxes: torch.Tensor,
    means: _Four = None,
    stds: _Four = None,
    max_shape: Sequence[int] | None = None,
    wh_ratio_clip: float = 0.016,
) -> torch.Tensor:
    image = [9999, 9999] if max_shape is None else max_shape
    return torch.ops.npu.npu_bounding_box_decode(
        *_paired(bboxes, pred_bboxes), *_moments(means, stds), image, wh_ratio_clip
    )
