#include "vendor_ops/cores/expectations.h"

#include <ATen/TensorOperators.h>

#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops {

void expect_shape(const char* name, const at::Tensor& tensor,
                  std::initializer_list<c10::SymDimVector> shapes) {
  if (!tensor.defined()) return;
  for (const c10::SymIntArrayRef shape : shapes) {
    if (tensor.sym_sizes() == shape) return;
  }
  std::string wanted;
  for (const c10::SymIntArrayRef shape : shapes) wanted += c10::str(wanted.empty() ? "" : " or ", shape);
  refuse(ErrorCode::kParam,
         c10::str(name, " must have the shape ", wanted, ", but has ", tensor.sym_sizes()));
}

void expect_within(const char* name, const at::Tensor& indices, int64_t least, int64_t end) {
  if (!indices.defined()) return;
  const at::Tensor wrong = indices.masked_select((indices < least) | (indices >= end));
  ANYPU_EXPECT_VALUE(wrong.numel() == 0, name, " holds ", wrong[0].item<int64_t>(), ", which is outside [",
                     least, ", ", end, ")");
}

}  // namespace anypu::vendor_ops
