#include <algorithm>
#include <bit>

#include "vendor_ops/tensor/schemas.h"

namespace anypu::vendor_ops {
namespace {

Tensor box_in(const NpuSlice& a) {
  ANYPU_EXPECT(std::ssize(a.offsets) == a.input.dim() && std::ssize(a.size) == a.input.dim(),
               "offsets and size must each have an entry for the ", a.input.dim(), " dimensions of input");
  Tensor box = a.input;
  for (int64_t dim = 0; dim < box.dim(); ++dim) {
    ANYPU_EXPECT(a.offsets[dim] >= 0 && a.size[dim] >= 0 && box.sym_size(dim) >= a.offsets[dim] + a.size[dim],
                 "offsets ", c10::IntArrayRef(a.offsets), " and size ", c10::IntArrayRef(a.size),
                 " reach outside input of shape ", a.input.sym_sizes());
    box = box.narrow(dim, a.offsets[dim], a.size[dim]);
  }
  return box;
}

const Define<NpuSlice> kSlicedCopy({
    .prepare = [](const auto& a) -> Outputs { return {Output::like(box_in(a))}; },
    .reference = [](const auto& a) -> Tensors { return {box_in(a)}; },
});

// NumPy's basic indexing. Bit i of each mask says what entry i is: a slice without that end, `...`, None, or
// one index.
struct StridedSlice {
  explicit StridedSlice(const NpuIndexing& a) : view(a.input) {
    const int64_t entries = std::ssize(a.begin);
    ANYPU_EXPECT(entries < 64 && std::ssize(a.end) == entries && std::ssize(a.strides) == entries,
                 "begin, end and strides must be equally long");
    const uint64_t all = (uint64_t{1} << entries) - 1, ellipses = a.ellipsis_mask & all;
    const int64_t skipped = view.dim() - std::popcount(all & ~(ellipses | a.new_axis_mask));
    ANYPU_EXPECT(std::popcount(ellipses) <= 1, "ellipsis_mask can have only one bit");
    ANYPU_EXPECT(skipped >= 0, "there are more indices than the ", view.dim(), " dimensions of input");
    for (int64_t entry = 0, dim = 0; entry < entries; ++entry) {
      const auto is_in = [&](int64_t mask) { return (mask >> entry & 1) != 0; };
      if (is_in(a.ellipsis_mask)) {
        dim += skipped;
      } else if (is_in(a.new_axis_mask)) {
        view = view.unsqueeze(dim++);
      } else if (is_in(a.shrink_axis_mask)) {
        ANYPU_EXPECT(a.strides[entry] > 0, "a single index needs a positive stride");
        pick(dim, a.begin[entry]);
      } else {
        cut(dim++, is_in(a.begin_mask) ? std::nullopt : std::optional(a.begin[entry]),
            is_in(a.end_mask) ? std::nullopt : std::optional(a.end[entry]), a.strides[entry]);
      }
    }
    ANYPU_EXPECT(view.dim() <= 8, "the result can have at most 8 dimensions, but has ", view.dim());
  }

  // The dimensions in `reversed` are still in ascending order.
  Tensor view;
  std::vector<int64_t> reversed;

 private:
  int64_t length(int64_t dim) const { return view.sym_size(dim).guard_int(__FILE__, __LINE__); }

  void pick(int64_t dim, int64_t index) {
    ANYPU_EXPECT(index >= -length(dim) && index < length(dim), "the index ", index,
                 " is outside a dimension of ", length(dim));
    view = view.select(dim, index);
  }

  void cut(int64_t dim, std::optional<int64_t> begin, std::optional<int64_t> end, int64_t step) {
    ANYPU_EXPECT(step != 0, "stride should not be 0");
    if (step < 0) {
      const int64_t size = length(dim);
      const auto clamped = [&](int64_t at) {
        return std::clamp<int64_t>(at < 0 ? at + size : at, -1, size - 1);
      };
      const int64_t last = begin ? clamped(*begin) : size - 1, before = end ? clamped(*end) : -1;
      step = -step;
      begin = last > before ? last - (last - before - 1) / step * step : last + 1;
      end = last + 1;
      reversed.push_back(dim);
    }
    view = view.slice(dim, begin, end, step);
  }
};

const Define<NpuIndexing> kStridedSlice({
    .prepare = [](const auto& a) -> Outputs { return {Output::like(StridedSlice(a).view)}; },
    .reference = [](const auto& a) -> Tensors {
      const StridedSlice slice(a);
      return {slice.reversed.empty() ? slice.view : slice.view.flip(slice.reversed)};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
