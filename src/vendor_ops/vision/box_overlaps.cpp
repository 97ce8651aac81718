// Intersection over union of upright boxes, and the losses that build on it.

#include <numbers>

#include "npu/handles.h"
#include "vendor_ops/framework/derived_gradients.h"
#include "vendor_ops/vision/schemas.h"

namespace anypu::vendor_ops {
namespace {

// The wrapper adds 0.01 to each side of a box. Before the 950 it computes in float16, and adds none to the
// intersection.
template <typename Arguments>
Tensors overlap_table(const Arguments& a, bool is_950) {
  constexpr double kMargin = 0.01;
  const auto rounded = [&](const Tensor& values) { return as_float(is_950 ? values : values.to(at::kHalf)); };
  const Tensors found = rounded(a.bboxes).chunk(2, 1), wanted = rounded(a.gtboxes).unsqueeze(1).chunk(2, 2);
  const Tensor shared = (found[1].minimum(wanted[1]) - found[0].maximum(wanted[0]) + (is_950 ? kMargin : 0))
                            .clamp_min_(0)
                            .prod(2);
  Tensor whole = (wanted[1] - wanted[0] + kMargin).prod(2);
  if (a.mode != 1) whole = whole + (found[1] - found[0] + kMargin).prod(1) - shared;
  return {rounded(shared / whole)};
}

constexpr const char* kOverlapTableContract =
    "bboxes: float[boxes, 4], gtboxes: float[truths, 4] -> bboxes[truths, boxes]";

const Define<NpuIou> kOverlapTable({
    .contract = kOverlapTableContract,
    .reference = [](const auto& a) { return overlap_table(a, npu::chip().series == "950"); },
});

const Define<NpuPtiou> kOlderOverlapTable({
    .contract = kOverlapTableContract,
    .reference = [](const auto& a) { return overlap_table(a, /*is_950=*/false); },
});

enum class BoxPenalty { kEnclosure, kDistance, kDistanceAndShape };

// Boxes are columns, of centres and sizes if `trans` and otherwise of corners. Each member is [x or y, 1 or
// truths, boxes].
struct BoxColumns {
  BoxColumns(const Tensor& boxes, bool trans) {
    const Tensors halves = as_float(boxes).chunk(2, 0);
    low = trans ? halves[0] - halves[1] / 2 : halves[0];
    high = trans ? halves[0] + halves[1] / 2 : halves[1];
    sides = high - low;
  }
  Tensor low, high, sides;
};

Tensor penalized_overlap(BoxPenalty penalty, const Tensor& boxes, const Tensor& truths, bool trans,
                         bool is_cross, bool over_truth = false) {
  constexpr double kTiny = 1e-9;
  const BoxColumns one(boxes.unsqueeze(1), trans), other(truths.unsqueeze(is_cross ? 2 : 1), trans);
  const auto area = [](const Tensor& sides) { return sides[0] * sides[1]; };
  const Tensor shared = area((one.high.minimum(other.high) - one.low.maximum(other.low)).clamp_min(0));
  const Tensor either = area(one.sides) + area(other.sides) - shared + kTiny;
  const Tensor overlap = shared / (over_truth ? area(other.sides) + kTiny : either);
  const Tensor around = one.high.maximum(other.high) - one.low.minimum(other.low);
  if (penalty == BoxPenalty::kEnclosure) return overlap - 1 + either / (area(around) + kTiny);
  Tensor result = overlap - ((one.low + one.high - other.low - other.high) / 2).square().sum(0) /
                                (around.square().sum(0) + kTiny);
  if (penalty == BoxPenalty::kDistance) return result;
  const auto slant = [&](const BoxColumns& box) { return (box.sides[0] / (box.sides[1] + kTiny)).atan(); };
  const Tensor unlikeness = ((slant(other) - slant(one)) * (2 / std::numbers::pi)).square();
  return result - unlikeness * (unlikeness / (1 - overlap + unlikeness + kTiny)).detach();
}

#define ANYPU_BOX_PAIRS(boxes)                                                                         \
  boxes                                                                                                \
      ": float[4, boxes], gtboxes: float[4, truths], unsupported('the divisor of its mode iof is not " \
      "published': mode)"

Output output_for_pairs(const Tensor& boxes, const Tensor& truths, bool is_cross) {
  ANYPU_EXPECT(is_cross || boxes.sym_size(1) == truths.sym_size(1), "without is_cross, gtboxes must have ",
               boxes.sym_size(1), " columns");
  return Output::tensor({is_cross ? truths.sym_size(1) : 1, boxes.sym_size(1)},
                        truths.scalar_type() == at::kHalf ? at::kHalf : boxes.scalar_type());
}

template <typename Arguments, BoxPenalty kPenalty>
constexpr Operator<Arguments> kBoxLossBackwardOperator{
    .contract = ANYPU_BOX_PAIRS("bboxes") ", grad: float -> like(bboxes), like(gtboxes)",
    .check =
        [](const Arguments& a, Sizes&) {
          const c10::SymInt pairs =
              c10::multiply_integers(output_for_pairs(a.bboxes, a.gtboxes, a.is_cross).shape);
          ANYPU_EXPECT(a.grad.sym_numel() == pairs, "grad must have ", pairs, " elements");
        },
    .reference =
        [](const Arguments& a) {
          const auto formula = [&](const Tensors& x) {
            return Tensors{penalized_overlap(kPenalty, x[0], x[1], a.trans, a.is_cross).flatten()};
          };
          return differentiate({a.bboxes, a.gtboxes}, formula, a.grad.flatten());
        },
};

const Define<NpuGiouBackward> kEnclosureLossBackward(
    kBoxLossBackwardOperator<NpuGiouBackward, BoxPenalty::kEnclosure>);
const Define<NpuDiouBackward> kDistanceLossBackward(
    kBoxLossBackwardOperator<NpuDiouBackward, BoxPenalty::kDistance>);
const Define<NpuCiouBackward> kCompleteLossBackward(
    kBoxLossBackwardOperator<NpuCiouBackward, BoxPenalty::kDistanceAndShape>);

// Its result is a column.
const Define<NpuGiou> kEnclosureLoss({
    .contract = "input: float[4, boxes], gtboxes: float[4, boxes], trans = True, is_cross = False, mode = 0",
    .prepare = [](const auto& a) -> Outputs {
      return {Output::tensor({a.input.sym_size(1), 1}, output_for_pairs(a.input, a.gtboxes, false).dtype)};
    },
    .reference = [](const auto& a) -> Tensors {
      return {penalized_overlap(BoxPenalty::kEnclosure, a.input, a.gtboxes, true, false).t()};
    },
    .gradient = "npu_giou_backward(grad=grad[0], bboxes=input) -> input, gtboxes",
});

const Define<NpuDiou> kDistanceLoss({
    .contract = ANYPU_BOX_PAIRS("input"),
    .prepare = [](const auto& a) -> Outputs { return {output_for_pairs(a.input, a.gtboxes, a.is_cross)}; },
    .reference = [](const auto& a) -> Tensors {
      return {penalized_overlap(BoxPenalty::kDistance, a.input, a.gtboxes, a.trans, a.is_cross)};
    },
    .gradient = "npu_diou_backward(grad=grad[0], bboxes=input) -> input, gtboxes",
});

// The gradient finds the difference of the slants again, so `atan_sub_flag` changes nothing. Mode 1 divides
// by the truth's area.
const Define<NpuCiou> kCompleteLoss({
    .contract = "input: float[4, boxes], gtboxes: float[4, truths], mode = 0|1",
    .prepare = [](const auto& a) -> Outputs { return {output_for_pairs(a.input, a.gtboxes, a.is_cross)}; },
    .reference = [](const auto& a) -> Tensors {
      return {penalized_overlap(BoxPenalty::kDistanceAndShape, a.input, a.gtboxes, a.trans, a.is_cross,
                                a.mode == 1)};
    },
    .gradient = "grad[0], input, gtboxes -> input, gtboxes",
    .backward =
        [](const NpuCiou& a, const Values&, const Values& grads) {
          return a.call.call("npu::npu_ciou_backward",
                             {{"grad", grads[0]}, {"bboxes", a.input}, {"atan_sub", c10::IValue()}});
        },
});

#undef ANYPU_BOX_PAIRS

}  // namespace
}  // namespace anypu::vendor_ops
