"""Suppression within each class, in float16. The last class is the background."""

import torch
from torch import Tensor


def npu_batched_multiclass_nms(
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float = 0.05,
    nms_thr: float = 0.45,
    max_num: int = 50,
    score_factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each image, `max_num` rows of a box and its score, and their classes."""
    scores = multi_scores[..., :-1]
    if score_factors is not None:
        scores = scores * score_factors.unsqueeze(-1)
    boxes = multi_bboxes.reshape(*scores.shape[:2], -1, 4)
    kept, best, classes, _ = torch.ops.npu.npu_batch_nms(
        boxes.half(), scores.half(), score_thr, nms_thr, max_num, max_num
    )
    return torch.cat([kept, best.unsqueeze(-1)], -1), classes


def npu_multiclass_nms(
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float = 0.05,
    nms_thr: float = 0.45,
    max_num: int = 50,
    score_factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same for one image."""
    rows, classes = npu_batched_multiclass_nms(
        multi_bboxes, multi_scores[None], score_thr, nms_thr, max_num, score_factors
    )
    return rows[0], classes[0]
