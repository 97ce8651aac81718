#pragma once

#include "vendor_ops/cores/factor.h"
#include "vendor_ops/cores/row_groups.h"

// Products of factors that may be quantized.
namespace anypu::vendor_ops::products {

void check_dtypes(const Factor& x, const Factor& weight);

// Checks that the two can be multiplied. Their batches broadcast.
c10::SymDimVector shape_of(const Factor& x, const Factor& weight);

// The blocks of the two factors' scales, from a list [rows, columns, inner] that may be empty.
std::pair<Factor::Blocks, Factor::Blocks> blocks_of(c10::IntArrayRef group_sizes);

// A card multiplies int8 by int4 as two products of int4, which sum to (x - 8) @ weight. The caller's bias
// makes up for that, and comes between the weight's scales and those of x.
inline bool is_split_product(const Factor& x, const Factor& weight) {
  return x.dtype().name == "int8" && weight.dtype().name == "int4";
}

// In float64, where sums of integers are exact. An int32 bias, or any beside a packed scale, is added before
// the scales and others after them. It may be undefined. For a result of int32 nothing is scaled, and for one
// of int8 the offsets in packed scales are added.
at::Tensor multiply(const Factor& x, const Factor& weight, const at::Tensor& bias,
                    at::ScalarType result = at::kFloat);

// Checks a product by groups with one result, and returns its shape.
c10::SymDimVector shape_of(const Factor& x, const GroupFactors& weights, const at::Tensor& group_list);

// Each group's rows by its weight, in float32. Other rows give zeros. `biases` goes with the weights.
at::Tensor multiply(const Factor& x, const GroupFactors& weights, at::TensorList biases,
                    const RowGroups& groups);

}  // namespace anypu::vendor_ops::products
