#include "vendor_ops/serving/schemas.h"

namespace anypu::vendor_ops {
namespace {

Tensors filter_logits(const NpuTopKTopP& a) {
  const int64_t words = a.logits.size(1);
  if (words == 0) return {a.logits};
  const auto [sorted, order] = as_float(a.logits).sort(/*stable=*/true, 1, /*descending=*/false);
  if (a.k.defined()) {
    const Tensor k = a.k.to(at::kLong).clamp_max(words).masked_fill_(a.k < 1, words);
    sorted.masked_fill_(sorted < sorted.gather(1, (words - k).unsqueeze(1)), -INFINITY);
  }
  if (a.p.defined()) {
    const Tensor dropped = sorted.softmax(1).cumsum(1) <= (1 - as_float(a.p)).unsqueeze(1);
    dropped.select(1, -1).zero_();
    sorted.masked_fill_(dropped, -INFINITY);
  }
  return {sorted.scatter(1, order, sorted)};
}

const Define<NpuTopKTopP> kTopKTopP({
    .contract = "logits: float[rows, words], p: logits[rows], k: int32[rows] -> like(logits)",
    .check = [](const auto& a,
                Sizes&) { ANYPU_EXPECT(a.p.defined() || a.k.defined(), "p or k is required"); },
    .reference = filter_logits,
});

}  // namespace
}  // namespace anypu::vendor_ops
