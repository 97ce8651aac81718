// Writes each sequence's new tokens into a cache that is not paged.

#include <ATen/ops/cat.h>

#include "vendor_ops/cores/attention/cache.h"
#include "vendor_ops/serving/schemas.h"

namespace anypu::vendor_ops {
namespace {

template <typename Arguments>
void check_spans(const Arguments& a, Sizes& /*sizes*/) {
  const int64_t axis = c10::maybe_wrap_dim(a.axis, a.input.dim());
  ANYPU_EXPECT(axis > 0 && a.updates.dim() == a.input.dim() && a.updates.sym_numel() > 0,
               "axis cannot be the first, and updates must have elements and the rank of input");
  for (int64_t dim = 1; dim < a.input.dim(); ++dim) {
    ANYPU_EXPECT(dim == axis ? a.updates.sym_size(dim) <= a.input.sym_size(dim)
                             : a.updates.sym_size(dim) == a.input.sym_size(dim),
                 "updates of shape ", a.updates.sym_sizes(), " do not fit input of shape ",
                 a.input.sym_sizes());
  }
  const c10::SymInt rows = a.updates.sym_size(0);
  ANYPU_EXPECT(a.indices.dim() == 2
                   ? a.indices.sym_size(0) == rows && a.indices.sym_size(1) == 2
                   : a.indices.dim() < 2 && a.indices.sym_numel() == rows && rows <= a.input.sym_size(0),
               "indices must hold a start, or a row of input and a start, for each of the ", rows,
               " rows of updates");
}

// For each row of the updates, where it goes. It is undefined if that is outside.
Tensors spans_in(const Tensor& whole, const auto& a) {
  const std::vector<int64_t> indices = attention::indices_in(a.indices);
  const int64_t axis = c10::maybe_wrap_dim(a.axis, whole.dim()), length = a.updates.size(axis);
  Tensors spans;
  for (int64_t i = 0; i < a.updates.size(0); ++i) {
    const int64_t row = a.indices.dim() == 2 ? indices[2 * i] : i,
                  start = indices[a.indices.dim() == 2 ? 2 * i + 1 : i];
    const bool is_inside =
        row >= 0 && row < whole.size(0) && start >= 0 && start + length <= whole.size(axis);
    spans.push_back(is_inside ? whole[row].narrow(axis - 1, start, length) : Tensor());
  }
  return spans;
}

void write_spans(const Tensor& whole, const auto& a) {
  const Tensors spans = spans_in(whole, a);
  for (int64_t i = 0; i < std::ssize(spans); ++i) {
    ANYPU_EXPECT_VALUE(spans[i].defined(), "indices puts row ", i, " of updates outside input");
    spans[i].copy_(a.updates[i]);
  }
}

const Define<ScatterUpdate> kWriteSpansToCopy({
    .contract = "input: any[rows, +rest], indices: index, updates: input -> like(input)",
    .check = check_spans,
    .compute = [](const auto& a, Results out) { write_spans(out[0].copy_(a.input), a); },
});

const Define<ScatterUpdateInPlace> kWriteSpans({
    .contract = "input: any[rows, +rest], indices: index, updates: input",
    .check = check_spans,
    .compute = [](const auto& a, Results) { write_spans(a.input, a); },
    .picks =
        [](const auto& a, const Tensor& whole) {
          Tensors parts{whole.new_empty({0})};
          for (const Tensor& span : spans_in(whole, a)) {
            if (span.defined()) parts.push_back(span.flatten());
          }
          return at::cat(parts);
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
