#include "vendor_ops/cores/attention/cache.h"

#include <algorithm>

#include <ATen/TensorOperators.h>
#include <ATen/core/List.h>
#include <ATen/ops/arange.h>

#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops::attention {
namespace {

c10::List<std::optional<at::Tensor>> block_and_row(const at::Tensor& slots, const at::Tensor& cache) {
  return {slots.floor_divide(cache.size(1)), slots.remainder(cache.size(1))};
}

}  // namespace

bool is_nz(const at::Tensor& cache, const c10::SymInt& heads, const c10::SymInt& width) {
  return (cache.sym_size(2) != heads || cache.sym_size(3) != width) && cache.sym_size(3) == nz_piece(cache) &&
         cache.sym_size(1) * nz_piece(cache) == heads * width;
}

std::vector<int64_t> indices_in(const at::Tensor& tensor) {
  return tensor.defined() ? integers_in(tensor) : std::vector<int64_t>();
}

void write_slots(const char* name, const at::Tensor& cache, const at::Tensor& tokens,
                 const at::Tensor& slots) {
  const int64_t count = cache.size(0) * cache.size(1);
  const at::Tensor wrong = slots.masked_select(slots >= count);
  ANYPU_EXPECT_VALUE(wrong.numel() == 0, name, " holds ", wrong[0].item<int64_t>(), ", but the cache has ",
                     count, " slots");
  const at::Tensor used = (slots >= 0).nonzero().squeeze(1);
  cache.index_put_(block_and_row(slots.take(used).to(at::kLong), cache),
                   tokens.index_select(0, used).reshape({used.size(0), cache.size(2), cache.size(3)}));
}

at::Tensor read_slots(const at::Tensor& cache, const at::Tensor& slots) {
  const at::Tensor valid = slots.masked_select((slots >= 0) & (slots < cache.size(0) * cache.size(1)));
  return cache.index(block_and_row(valid.to(at::kLong), cache));
}

at::Tensor slots_in(const at::Tensor& cache, const at::Tensor& blocks, int64_t length) {
  const int64_t size = cache.size(1), covered = std::clamp<int64_t>(length, 0, blocks.size(0) * size);
  const at::Tensor positions = at::arange(covered, blocks.options().dtype(at::kLong));
  const at::Tensor block = blocks.take(positions.floor_divide(size)).to(at::kLong);
  at::Tensor slots = positions.new_full({std::max<int64_t>(length, 0)}, -1);
  slots.narrow(0, 0, covered)
      .copy_((block * size + positions.remainder(size)).masked_fill_(block >= cache.size(0), -1));
  return slots;
}

}  // namespace anypu::vendor_ops::attention
