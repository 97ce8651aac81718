import torch

from fused.calls import f32, i32, ones, ops, with_value

CODING = {f"means{i}": 0.1 for i in range(4)} | {f"stds{i}": 0.5 for i in range(4)}
SUPPRESSION = {"iou_threshold": 0.3, "scores_threshold": 0.0, "max_output_size": -1}
OPTIONS = {
    "anypu::suppress_rotated_boxes": SUPPRESSION,
    "npu::npu_anchor_response_flags": {"featmap_size": [3, 2], "stride": [1, 1]},
    "npu::npu_ifmr": {"min_percentile": 0.99, "max_percentile": 0.99, "with_offset": True}
    | {"search_start": 0.7, "search_end": 1.3, "search_step": 0.2},
    "npu::npu_grid_assign_positive": {"num_gts": 2, "pos_iou_thr": 0.5, "min_pos_iou": 0.0}
    | {"gt_max_assign_all": True},
}
SPLITS = dict.fromkeys(["npu_conv2d", "npu_conv2d_backward"], (2,))
# It waits for the number of boxes that it returns.
UNSAMPLED = ["npu::npu_nms_rotated"]


def corners(*shape):
    low = torch.rand(*shape, 2) * 2
    return torch.cat([low, low + 2 + torch.rand(*shape, 2)], -1)


def convolutions():
    r = torch.randn
    window = {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 1], "groups": 1}
    image = {"input": r(2, 3, 5, 4), "weight": r(3, 3, 2, 2)} | window
    volume = {"input": r(2, 2, 3, 3, 3), "weight": r(4, 2, 2, 2, 2), "bias": None, "groups": 1}
    volume |= {"stride": [1] * 3, "padding": [0] * 3, "dilation": [1] * 3}
    four_filters = image | {"weight": r(4, 3, 2, 2)}
    for name, given, shape in [
        ("npu_conv2d", four_filters | {"bias": r(4)}, (2, 4, 3, 3)),
        ("npu_conv3d", volume, (2, 4, 2, 2, 2)),
    ]:
        yield name, given
        yield f"{name}.out", given | {"out": torch.zeros(shape)}
    yield "npu_conv2d_backward", four_filters | {"grad_output": r(2, 4, 3, 3), "output_mask": [True] * 3}
    yield "npu_conv_transpose2d", image | {"bias": r(3), "output_padding": [1, 0]}
    yield "npu_convolution", image | {"input": r(2, 3, 5, 4), "bias": r(3)}
    yield (
        "npu_convolution_transpose",
        image | {"input": r(2, 3, 5, 4), "bias": r(3), "output_padding": [1, 0]},
    )
    yield (
        "npu_stride_add",
        {"input": r(2, 20, 3), "other": r(2, 16, 3), "offset1": 1, "offset2": 0, "c1_len": 1},
    )

    def deformed():
        given = {"input": r(2, 2, 3, 3), "weight": r(4, 2, 2, 2), "offset": r(2, 12, 2, 2)}
        return given | {"kernel_size": [2, 2], "stride": [1] * 4, "padding": [0] * 4}

    yield "npu_deformable_conv2d", deformed() | {"bias": r(4)}
    yield "npu_deformable_conv2dbk", deformed() | {"grad_output": r(2, 4, 2, 2), "offset_out": r(2, 2, 4, 4)}


def written_by_hand():
    r = torch.randn
    yield from convolutions()
    rois = torch.cat([torch.tensor([[1.0], [0]]), corners(2)], 1)
    pooling = {"rois": rois, "spatial_scale": 1.0, "pooled_height": 2, "pooled_width": 3, "sample_num": 2}
    yield "npu_roi_align", pooling | {"input": r(2, 3, 5, 5), "roi_end_mode": 0}
    yield "npu_roi_alignbk", pooling | {"input": r(2, 3, 2, 3), "xdiff_shape": [2, 3, 5, 5]}
    pooling = {"rois": rois[..., None].clone(), "spatial_scale": 1.0, "group_size": 2, "output_dim": 3}
    yield "npu_ps_roi_pooling", pooling | {"input": r(2, 12, 5, 5)}
    yield "npu_ps_roi_pooling_backward", pooling | {"output_grad": r(2, 3, 2, 2), "input_size": [5, 5]}
    for name in ("npu_iou", "npu_ptiou"):
        yield name, {"bboxes": corners(3), "gtboxes": corners(2)}
    for name in ("npu_giou", "npu_diou", "npu_ciou"):
        form = {"trans": True, "is_cross": False}
        yield name, form | {"input": torch.rand(4, 3), "gtboxes": torch.rand(4, 3)}
        form |= {"atan_sub": None} if name == "npu_ciou" else {}
        yield (
            f"{name}_backward",
            form | {"grad": r(1, 3), "bboxes": torch.rand(4, 3), "gtboxes": torch.rand(4, 3)},
        )
    yield "npu_bounding_box_encode", CODING | {"anchor_box": corners(3), "ground_truth_box": corners(3)}
    bounds = {"max_shape": [9, 9], "wh_ratio_clip": 0.1}
    yield "npu_bounding_box_decode", CODING | bounds | {"rois": corners(3), "deltas": r(3, 4)}
    yield (
        "npu_yolo_boxes_encode",
        {"input": corners(3), "gt_bboxes": corners(3), "stride": torch.tensor([2, 4, 8]).int()},
    )
    first, second = torch.cat([corners(2, 2, 3), r(2, 2, 3, 1) * 20], -1)
    yield (
        "npu_rotated_box_encode",
        {"input": first.mT.contiguous(), "gt_bboxes": second.mT.contiguous(), "weight": torch.ones(5)},
    )
    yield (
        "npu_rotated_box_decode",
        {"input": first.mT.contiguous(), "deltas": r(2, 5, 3), "weight": torch.ones(5)},
    )
    for name in ("npu_rotated_iou", "npu_rotated_overlaps"):
        yield name, {"input": first.clone(), "query_boxes": second.clone()}
    thresholds = {"iou_threshold": torch.tensor(0.5), "scores_threshold": torch.tensor(0.0)}
    yield "npu_nms_v4", {"input": corners(6), "scores": torch.rand(6), "max_output_size": 4} | thresholds
    yield "npu_nms_with_mask", {"input": torch.cat([corners(6), torch.rand(6, 1)], 1), "iou_threshold": 0.5}
    most = {"score_threshold": 0.1, "iou_threshold": 0.5, "max_size_per_class": 2, "max_total_size": 4}
    yield "npu_batch_nms", {"input": corners(2, 5, 1), "scores": torch.rand(2, 5, 3)} | most
    yield "npu_random_choice_with_mask", {"x": r(4, 5) > 0, "count": 3}


def box_pairs(count):
    return ops.npu_ciou(*ones(2, 4, count, dtype=f32), True, False)


def pair_gradient(trans):
    return ops.npu_diou_backward(ones(1, 2), *ones(2, 4, 2), trans)


CASES = {
    "npu_ciou pairs": with_value(box_pairs, 1000, 1024),
    "npu_ciou_backward absent": (
        lambda: ops.npu_ciou_backward(ones(1, 2), *ones(2, 4, 2), None, True, False),
        lambda: pair_gradient(True),
    ),
    "npu_diou_backward form": with_value(pair_gradient, False, True),
    "npu_yolo_boxes_encode boxes": with_value(
        lambda count: ops.npu_yolo_boxes_encode(*ones(2, count, 4), ones(count, dtype=i32)), 20481, 20480
    ),
    "npu_rotated_iou queries": with_value(
        lambda count: ops.npu_rotated_iou(ones(1, 1, 5), ones(1, count, 5)), 1601, 1600
    ),
}
