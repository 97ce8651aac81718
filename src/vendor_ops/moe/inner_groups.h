#pragma once

#include "vendor_ops/cores/products.h"

namespace anypu::vendor_ops {

// Quantized factors whose groups divide the inner dimension, as in the gradient of the experts' weights.
// Each group has a row of scales, or else exponents in the layout of npu_grouped_dynamic_mx_quant.
struct InnerGroups {
  // Checks the factors, and returns [groups, rows, columns].
  c10::SymDimVector shape(const c10::SymInt& groups) const;
  at::Tensor product(const RowGroup& group) const;

  at::Tensor x, weight, x_scale, weight_scale;
  std::optional<int64_t> x_code, weight_code;
};

}  // namespace anypu::vendor_ops
