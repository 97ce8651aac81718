// Boxes as regression targets against anchors, and the assignment of anchors to true boxes.

#include <algorithm>
#include <cmath>

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include "npu/handles.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/vision/schemas.h"

namespace anypu::vendor_ops {
namespace {

// From the corners x1, y1, x2 and y2 along dimension 1. `extra` is 1 where the last pixel belongs to the box.
struct CentredBoxes {
  explicit CentredBoxes(const Tensor& corners, double extra = 0) {
    const Tensor low = as_float(corners.narrow(1, 0, 2)), high = as_float(corners.narrow(1, 2, 2));
    centres = (low + high) / 2;
    sides = high - low + extra;
  }

  Tensor deltas_to(const CentredBoxes& other) const {
    return at::cat({(other.centres - centres) / sides, (other.sides / sides).log()}, 1);
  }

  Tensor moved_by(const Tensor& shifts, const Tensor& log_scales, double extra = 0) const {
    const Tensor middle = centres + sides * shifts, reach = (sides * log_scales.exp() - extra) / 2;
    return at::cat({middle - reach, middle + reach}, 1);
  }

  Tensor centres, sides;
};

Tensor row_beside(const Tensor& tensor, c10::ArrayRef<double> values) {
  return as_float(at::tensor(values, at::kDouble)).to(tensor.device());
}

// The vendor's tests show float16's rounding in a float32 result before the 950.
const Define<NpuBoundingBoxEncode> kEncodeBoxes({
    .contract =
        "anchor_box: float16|float32[boxes, 4], ground_truth_box: like(anchor_box) -> like(anchor_box)",
    .reference = [](const NpuBoundingBoxEncode& a) -> Tensors {
      const auto rounded = [](const Tensor& values) {
        return npu::chip().series == "950" ? values : values.to(at::kHalf);
      };
      const Tensor raw =
          rounded(CentredBoxes(a.anchor_box, 1).deltas_to(CentredBoxes(a.ground_truth_box, 1)));
      return {rounded((raw - row_beside(raw, {a.means0, a.means1, a.means2, a.means3})) /
                      row_beside(raw, {a.stds0, a.stds1, a.stds2, a.stds3}))};
    },
});

// A 950 does not bound the scales, and lets a box reach the image's size instead of its last pixel.
Tensors decode_boxes(const NpuBoundingBoxDecode& a) {
  const bool is_950 = npu::chip().series == "950";
  const Tensors deltas = (a.deltas * row_beside(a.deltas, {a.stds0, a.stds1, a.stds2, a.stds3}) +
                          row_beside(a.deltas, {a.means0, a.means1, a.means2, a.means3}))
                             .chunk(2, 1);
  const double bound = is_950 ? INFINITY : std::abs(std::log(a.wh_ratio_clip));
  const double bottom = a.max_shape[0] - (is_950 ? 0 : 1), right = a.max_shape[1] - (is_950 ? 0 : 1);
  return {CentredBoxes(a.rois, 1)
              .moved_by(deltas[0], deltas[1].clamp(-bound, bound), 1)
              .clamp_min_(0)
              .minimum(row_beside(a.rois, {right, bottom, right, bottom}))};
}

const Define<NpuBoundingBoxDecode> kDecodeBoxes({
    .contract = "rois: float16|float32[boxes, 4], deltas: like(rois) -> like(rois)",
    .check =
        [](const auto& a, Sizes&) {
          ANYPU_EXPECT(a.max_shape.size() == 2 && a.wh_ratio_clip > 0,
                       "max_shape must hold a height and a width, and wh_ratio_clip be positive");
        },
    .reference = decode_boxes,
});

const Define<NpuYoloBoxesEncode> kEncodeForGrid({
    .contract = "gt_bboxes: float16|float32[boxes, 4], input: float16|float32[boxes, 4], stride: "
                "int32|int16|int8|uint8[boxes] -> like(gt_bboxes)",
    .reference = [](const auto& a) -> Tensors {
      constexpr double kLeast = 1e-6;
      const CentredBoxes anchors(a.input), truths(a.gt_bboxes);
      return {at::cat(
          {((truths.centres - anchors.centres) / a.stride.unsqueeze(1) + 0.5).clamp_(kLeast, 1 - kLeast),
           (truths.sides / anchors.sides).clamp_min_(kLeast).log_()},
          1)};
    },
});

// A rotated box has its angle in degrees after its corners, and is coded by the angle's tangent.
Tensor slope_of_boxes(const Tensor& boxes, const Tensor& weight) {
  ANYPU_EXPECT_SUPPORTED((weight == 1).all().item<bool>(),
                         "weight must hold ones: what others do is not published");
  return as_float(boxes.narrow(1, 4, 1)).deg2rad().tan_();
}

const Define<NpuRotatedBoxEncode> kEncodeRotatedBoxes({
    .contract =
        "input: float16|float32[batch, 5, boxes], gt_bboxes: like(input), weight: float[5] -> like(input)",
    .reference = [](const auto& a) -> Tensors {
      return {at::cat({CentredBoxes(a.input).deltas_to(CentredBoxes(a.gt_bboxes)),
                       slope_of_boxes(a.gt_bboxes, a.weight) - slope_of_boxes(a.input, a.weight)},
                      1)};
    },
});

const Define<NpuRotatedBoxDecode> kDecodeRotatedBoxes({
    .contract =
        "input: float16|float32[batch, 5, boxes], deltas: like(input), weight: float[5] -> like(input)",
    .reference = [](const auto& a) -> Tensors {
      const Tensors deltas = as_float(a.deltas).split(2, 1);
      return {at::cat({CentredBoxes(a.input).moved_by(deltas[0], deltas[1]),
                       (slope_of_boxes(a.input, a.weight) + deltas[2]).atan_().rad2deg_()},
                      1)};
    },
});

// Flags the anchors of each cell that holds the centre of a box.
const Define<NpuAnchorResponseFlags> kFlagAnchors({
    .contract = "input: float16|float32[boxes, 4] -> uint8[cells*num_base_anchors]",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.featmap_size.size() == 2 && a.stride.size() == 2 &&
                           std::ranges::min(a.featmap_size) > 0 && std::ranges::min(a.stride) > 0,
                       "featmap_size and stride must each hold 2 positive numbers");
          sizes.set("cells", a.featmap_size[0] * a.featmap_size[1]);
        },
    .compute =
        [](const NpuAnchorResponseFlags& a, Results out) {
          const Tensor centres = CentredBoxes(a.input).centres;
          const auto cell = [&](int axis) {
            return (centres.select(1, axis) / a.stride[axis])
                .floor_()
                .to(at::kLong)
                .clamp_(0, a.featmap_size[1 - axis] - 1);
          };
          out[0]
              .zero_()
              .view({a.featmap_size[0] * a.featmap_size[1], a.num_base_anchors})
              .index_fill_(0, cell(1) * a.featmap_size[1] + cell(0), 1);
        },
});

// The last two steps of MMDetection's GridAssigner. An anchor gets the number of its true box, counted
// from 1.
Tensors assign_positives(const NpuGridAssignPositive& a) {
  const Tensor is_responsible = a.box_responsible_flags != 0;
  const Tensor assigned = at::where((a.max_overlaps > a.pos_iou_thr) & is_responsible,
                                    as_float(a.argmax_overlaps) + 1, as_float(a.input));
  for (int64_t truth = 0; truth < std::min(a.num_gts, a.overlaps.size(0)); ++truth) {
    if (a.gt_max_overlaps[truth].item<double>() <= a.min_pos_iou) continue;
    Tensor is_best = a.overlaps[truth] == a.gt_max_overlaps[truth];
    if (!a.gt_max_assign_all) {
      expect_within("gt_argmax_overlaps", a.gt_argmax_overlaps[truth], 0, assigned.size(0));
      is_best.zero_()[a.gt_argmax_overlaps[truth].item<int64_t>()].fill_(1);
    }
    assigned.masked_fill_(is_best & is_responsible, truth + 1);
  }
  return {assigned};
}

const Define<NpuGridAssignPositive> kAssignPositives({
    .contract =
        R"(input: any[anchors], overlaps: float[truths, anchors], box_responsible_flags: uint8|bool[anchors],
                   max_overlaps: float[anchors], argmax_overlaps: int32|int16|int8|uint8[anchors], gt_max_overlaps: float[truths],
                   gt_argmax_overlaps: int32|int16|int8|uint8[truths] -> like(input))",
    .reference = assign_positives,
});

}  // namespace
}  // namespace anypu::vendor_ops
