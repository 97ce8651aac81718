// A random choice among flagged places, and the search for a feature map's quantization.

#include <algorithm>
#include <cmath>

#include <ATen/ops/randperm.h>

#include "vendor_ops/vision/schemas.h"

namespace anypu::vendor_ops {
namespace {

bool has_no_seed(const NpuRandomChoiceWithMask& a) { return a.seed == 0 && a.seed2 == 0; }

const Define<NpuRandomChoiceWithMask> kChooseFlagged({
    .contract = "x: bool[+all] -> int32[count, rank], bool[count]",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.x.dim() <= 5 && a.count > 0,
                       "x can have at most 5 dimensions, and count must be positive");
          sizes.set("rank", a.x.dim());
        },
    .draws = has_no_seed,
    .compute =
        [](const NpuRandomChoiceWithMask& a, Results out) {
          const npu::RandomDraw seeded{static_cast<uint64_t>(a.seed), static_cast<uint64_t>(a.seed2)};
          const Tensor places = a.x.nonzero().cpu();
          const Tensor chosen =
              at::randperm(places.size(0), npu::host_generator_for(has_no_seed(a) ? a.call.numbers : seeded),
                           at::kLong)
                  .slice(0, 0, a.count);
          out[0].zero_().narrow(0, 0, chosen.numel()).copy_(places.index_select(0, chosen));
          out[1].zero_().narrow(0, 0, chosen.numel()).fill_(1);
        },
});

// Tries multiples of a percentile as the top of the range of int8, and keeps the one with the least squared
// error.
void search_quantization(const NpuIfmr& a, Results out) {
  const Tensor data = as_float(a.data), shares = as_float(a.cumsum) / data.numel();
  const auto percentile = [&](double share) {
    return std::lerp(a.data_min.item<double>(), a.data_max.item<double>(),
                     (shares < share).sum().item<double>() / shares.numel());
  };
  const double low = percentile(1 - a.min_percentile), high = percentile(a.max_percentile);
  const double bottom = std::min(low, 0.0),
               top = a.with_offset ? std::max(high, 0.0) : std::max(std::abs(low), std::abs(high));
  double least_error = INFINITY;
  for (int64_t step = 0; step <= std::llround((a.search_end - a.search_start) / a.search_step); ++step) {
    const double reach = top * (a.search_start + step * a.search_step);
    const double scale = a.with_offset ? (reach - bottom) / 255 : reach / 127;
    const double offset = a.with_offset ? -std::nearbyint(bottom / scale) - 128 : 0;
    const auto error = (data / scale)
                           .round_()
                           .add_(offset)
                           .clamp_(-128, 127)
                           .sub_(offset)
                           .mul_(scale)
                           .sub_(data)
                           .square_()
                           .sum()
                           .item<double>();
    if (step > 0 && !(error < least_error)) continue;
    least_error = error;
    out[0].fill_(scale);
    out[1].fill_(offset);
  }
}

const Define<NpuIfmr> kSearchQuantization({
    .contract = "data: float16|float32[+all], data_min: data[1], data_max: data[1], cumsum: int32[bins] -> "
                "data[1], data[1]",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(sizes["all"] > 0 && sizes["bins"] > 0, "data and cumsum cannot be empty");
          ANYPU_EXPECT(a.search_step > 0 && a.search_start > 0 && a.search_start <= a.search_end,
                       "the search must rise from above 0");
        },
    .compute = search_quantization,
});

}  // namespace
}  // namespace anypu::vendor_ops
