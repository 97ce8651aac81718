// Non-maximum suppression, and the overlaps of rotated boxes that it can use.

#include <algorithm>
#include <cmath>

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "vendor_ops/cores/attention/cache.h"
#include "vendor_ops/vision/rectangles.h"
#include "vendor_ops/vision/schemas.h"

namespace anypu::vendor_ops {
namespace {

// Those above the threshold, the best first.
std::vector<int64_t> ranked_by_score(const Tensor& scores, double threshold) {
  const auto [sorted, order] = as_float(scores).sort(/*stable=*/true, 0, /*descending=*/true);
  return attention::indices_in(order.masked_select(sorted > threshold));
}

// Goes through the candidates, and keeps each that no earlier survivor overlaps too much.
Tensor surviving_boxes(const std::vector<Rectangle>& boxes, const std::vector<int64_t>& candidates,
                       double threshold, int64_t most) {
  std::vector<int64_t> kept;
  for (const int64_t candidate : candidates) {
    if (std::ssize(kept) == most) break;
    const auto hides = [&](int64_t better) {
      return intersection_over_union(boxes[better], boxes[candidate]) > threshold;
    };
    if (std::ranges::none_of(kept, hides)) kept.push_back(candidate);
  }
  return at::tensor(kept, at::kLong);
}

void store_survivors(const Tensor& kept, Results out) {
  out[0].zero_().narrow(0, 0, kept.numel()).copy_(kept);
  out[1].fill_(kept.numel());
}

// The result is padded whatever `pad_to_max_output_size` says.
const Define<NpuNmsV4> kSuppressBoxes({
    .contract =
        R"(input: float16|float32[boxes, 4], scores: float16|float32[boxes], iou_threshold: float[*one],
                   scores_threshold: float[*another] -> int32[most], int32[])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(sizes["one"] == 1 && sizes["another"] == 1,
                       "iou_threshold and scores_threshold must each be one number");
          ANYPU_EXPECT(a.max_output_size >= 0, "max_output_size cannot be negative");
          sizes.set("most", static_cast<int64_t>(a.max_output_size));
        },
    .compute =
        [](const NpuNmsV4& a, Results out) {
          store_survivors(surviving_boxes(upright_rectangles(a.input),
                                          ranked_by_score(a.scores, a.scores_threshold.item<double>()),
                                          a.iou_threshold.item<double>(), out[0].numel()),
                          out);
        },
});

// The boxes come sorted, each with its score.
const Define<NpuNmsWithMask> kMarkSurvivingBoxes({
    .contract = "input: float[boxes, columns] -> input[boxes, 5], int32[boxes], uint8[boxes]",
    .check =
        [](const auto&, Sizes& sizes) {
          ANYPU_EXPECT(sizes["columns"] >= 5, "input must hold 4 coordinates and a score for each box");
        },
    .reference = [](const NpuNmsWithMask& a) -> Tensors {
      const Tensor all = at::arange(a.input.size(0), at::kLong);
      const Tensor kept = surviving_boxes(upright_rectangles(a.input), attention::indices_in(all),
                                          a.iou_threshold, all.numel());
      return {a.input.narrow(1, 0, 5), all, all.new_zeros(all.sizes()).index_fill_(0, kept, 1)};
    },
});

// As [batch, boxes, 1 or classes, 4].
Tensor boxes_by_class(const NpuBatchNms& a) {
  return a.transpose_box ? a.input.permute({0, 3, 1, 2}) : a.input;
}

void suppress_in_each_class(const NpuBatchNms& a, Results out) {
  const int64_t classes = a.scores.size(2);
  for (int64_t image = 0; image < a.scores.size(0); ++image) {
    const Tensor boxes = boxes_by_class(a)[image].cpu().expand({-1, classes, 4}),
                 scores = a.scores[image].cpu();
    const Tensor left = scores.new_full(scores.sizes(), -INFINITY);
    for (int64_t label = 0; label < classes; ++label) {
      const Tensor own = scores.select(1, label);
      const Tensor kept =
          surviving_boxes(upright_rectangles(boxes.select(1, label)), ranked_by_score(own, a.score_threshold),
                          a.iou_threshold, a.max_size_per_class);
      left.select(1, label).index_copy_(0, kept, own.index_select(0, kept));
    }
    const Tensor best =
        at::tensor(ranked_by_score(left.flatten(), -INFINITY), at::kLong).slice(0, 0, a.max_total_size);
    const Tensors found{boxes.flatten(0, 1).index_select(0, best), scores.flatten().index_select(0, best),
                        best % classes};
    for (size_t i = 0; i < found.size(); ++i)
      out[i][image].zero_().narrow(0, 0, best.numel()).copy_(found[i]);
    out[3][image].fill_(best.numel());
  }
}

const Define<NpuBatchNms> kSuppressInEachClass({
    .contract = R"(input: float16|float32[batch, a, b, c], scores: input[batch, boxes, classes],
                   unsupported('it needs a window, which the wrapper does not pass': change_coordinate_frame)
                   -> input[batch, max_total_size, 4], input[batch, max_total_size], input[batch, max_total_size], int32[batch])",
    .check =
        [](const auto& a, Sizes& sizes) {
          const Tensor boxes = boxes_by_class(a);
          ANYPU_EXPECT(a.input.sym_numel() > 0 && a.scores.sym_numel() > 0 && a.max_size_per_class > 0,
                       "input and scores cannot be empty, and max_size_per_class must be positive");
          ANYPU_EXPECT(
              boxes.sym_size(1) == sizes["boxes"] &&
                  (boxes.sym_size(2) == 1 || boxes.sym_size(2) == sizes["classes"]) && boxes.sym_size(3) == 4,
              "input ", a.input.sym_sizes(),
              " must hold one box, or one for each class, for each row of scores ", a.scores.sym_sizes());
        },
    .compute = suppress_in_each_class,
});

// Given by their corners, the boxes turn the other way.
const Define<AnypuSuppressRotatedBoxes> kSuppressRotatedBoxes({
    .contract = "input: float[boxes, 5], scores: float[boxes], mode = 0|1 -> int32[boxes], int32[1]",
    .compute =
        [](const auto& a, Results out) {
          store_survivors(surviving_boxes(turned_rectangles(a.input, a.mode == 1, a.mode == 1 ? -1 : 1),
                                          ranked_by_score(a.scores, a.scores_threshold), a.iou_threshold,
                                          a.max_output_size),
                          out);
        },
});

// It waits for the count, as a card does.
const Define<NpuNmsRotated> kSuppressRotatedBoxesAndWait({
    .contract = "input: float[boxes, 5], scores: float[boxes], mode = 0|1",
    .compose = [](const NpuNmsRotated& a) -> Tensors {
      const Values found = a.call.call("anypu::suppress_rotated_boxes",
                                       {{"input", a.input.detach()}, {"scores", a.scores.detach()}});
      const Tensor& count = found[1].toTensor();
      return {found[0].toTensor().narrow(0, 0, count.item<int64_t>()), count};
    },
});

template <typename Arguments>
Tensors compare_rotated(const Arguments& a, double (*measure)(const Rectangle&, const Rectangle&)) {
  const Tensor table = at::empty({a.input.size(0), a.input.size(1), a.query_boxes.size(1)}, at::kDouble);
  auto* next = table.mutable_data_ptr<double>();
  for (int64_t image = 0; image < table.size(0); ++image) {
    const std::vector<Rectangle> queries = turned_rectangles(a.query_boxes[image], a.trans);
    for (const Rectangle& box : turned_rectangles(a.input[image], a.trans)) {
      for (const Rectangle& query : queries) *next++ = measure(box, query);
    }
  }
  return {table};
}

const Define<NpuRotatedOverlaps> kRotatedSharedAreas({
    .contract = "input: float[batch, boxes, 5], query_boxes: float[batch, queries, 5] -> input[batch, boxes, "
                "queries]",
    .reference = [](const auto& a) { return compare_rotated(a, shared_area); },
});

const Define<NpuRotatedIou> kRotatedOverlapTable({
    .contract = R"(input: float[batch, boxes, 5], query_boxes: float[batch, queries, 5],
                   unsupported('what it then computes is not published': mode, is_cross, v_threshold, e_threshold) -> input[batch, boxes, queries])",
    .reference = [](const auto& a) { return compare_rotated(a, intersection_over_union); },
});

}  // namespace
}  // namespace anypu::vendor_ops
