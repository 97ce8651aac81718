#include "vendor_ops/cores/products.h"

#include <algorithm>

#include <ATen/TensorOperators.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops::products {
namespace {

using at::Tensor;

// float32 sums this many products of int8 exactly, and no weight is ever widened whole.
constexpr int64_t kPanel = 512;

}  // namespace

void check_dtypes(const Factor& x, const Factor& weight) {
  const bool is_alike = x.is_quantized() ? weight.is_quantized() && x.is_integer() == weight.is_integer() &&
                                               x.dtype().bits >= weight.dtype().bits
                                         : weight.is_quantized() || &x.dtype() == &weight.dtype();
  ANYPU_EXPECT_OR(kType, is_alike, x.name(), " of ", x.dtype().name, " cannot be multiplied by ",
                  weight.name(), " of ", weight.dtype().name);
}

c10::SymDimVector shape_of(const Factor& x, const Factor& weight) {
  check_dtypes(x, weight);
  const bool x_is_longer = x.shape().size() > weight.shape().size();
  c10::SymDimVector shape(x_is_longer ? x.shape() : weight.shape());
  const c10::SymIntArrayRef shorter = x_is_longer ? weight.shape() : x.shape();
  bool fits = x.inner() == weight.inner();
  for (size_t from_end = 3; from_end <= shorter.size(); ++from_end) {
    c10::SymInt& size = shape[shape.size() - from_end];
    const c10::SymInt& other = shorter[shorter.size() - from_end];
    if (size == 1) size = other;
    fits = fits && (other == size || other == 1);
  }
  ANYPU_EXPECT(fits, "cannot multiply ", x.name(), " of shape ", x.shape(), " by ", weight.name(),
               " of shape ", weight.shape());
  shape[shape.size() - 2] = x.outer();
  shape.back() = weight.outer();
  return shape;
}

std::pair<Factor::Blocks, Factor::Blocks> blocks_of(c10::IntArrayRef group_sizes) {
  if (group_sizes.empty()) return {};
  ANYPU_EXPECT(group_sizes.size() == 3 &&
                   std::ranges::all_of(group_sizes, [](int64_t size) { return size >= 0 && size <= 65535; }),
               "group_sizes must be three numbers from 0 to 65535, but is ", group_sizes);
  return {{group_sizes[0], group_sizes[2]}, {group_sizes[1], group_sizes[2]}};
}

Tensor multiply(const Factor& x, const Factor& weight, const Tensor& bias, at::ScalarType result) {
  const bool is_split = is_split_product(x, weight);
  const int64_t inner = x.inner().expect_int();
  Tensor sums;
  for (int64_t begin = 0; begin == 0 || begin < inner; begin += kPanel) {
    const int64_t count = std::min(kPanel, inner - begin);
    const Tensor left = x.panel(begin, count);
    const Tensor part = (is_split ? left - 8 : left).matmul(weight.panel(begin, count).mT());
    sums = begin == 0 ? part.to(at::kDouble) : sums.add_(part);
  }

  const bool adds_first =
      bias.defined() && !is_split && (bias.scalar_type() == at::kInt || weight.has_packed_scale());
  if (adds_first) sums.add_(bias);
  if (result == at::kInt) return sums;
  if (const Tensor scales = weight.outer_scales(); scales.defined()) sums.mul_(scales.mT());
  if (bias.defined() && is_split) sums.add_(bias);
  if (const Tensor scales = x.outer_scales(); scales.defined()) sums.mul_(scales);
  if (bias.defined() && !is_split && !adds_first) sums.add_(bias);
  if (result == at::kChar && weight.has_packed_scale()) sums.add_(weight.packed_offsets().mT());
  return sums;
}

c10::SymDimVector shape_of(const Factor& x, const GroupFactors& weights, const Tensor& group_list) {
  ANYPU_EXPECT(x.shape().size() == 2 && x.has_separate_rows(), x.name(),
               " must be a matrix whose rows share neither bytes nor blocks of scales");
  expect_shape("group_list", group_list, {{weights.count()}});
  for (const Factor& weight : weights.all) {
    ANYPU_EXPECT(shape_of(x, weight).back() == weights.all[0].outer(), "all weights must be equally wide");
  }
  return {x.outer(), weights.all[0].outer()};
}

Tensor multiply(const Factor& x, const GroupFactors& weights, at::TensorList biases,
                const RowGroups& groups) {
  const Tensor result =
      x.panel(0, 0).new_zeros({x.outer().expect_int(), weights.all[0].outer().expect_int()});
  for (const auto [index, begin, size] : groups) {
    if (size == 0) continue;
    result.narrow(0, begin, size)
        .copy_(multiply(x.rows(begin, size), weights[index], weights.part_of(biases, index)));
  }
  return result;
}

}  // namespace anypu::vendor_ops::products
