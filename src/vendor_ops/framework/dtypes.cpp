#include "vendor_ops/framework/dtypes.h"

#include <algorithm>

#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops {
namespace {

constexpr Dtype kDtypes[] = {
#include "vendor_ops/framework/dtypes.inc"
};

bool is_torch_code(int64_t code) {
  return code >= 0 && code < static_cast<int64_t>(at::ScalarType::Undefined);
}

}  // namespace

std::span<const Dtype> dtypes() { return kDtypes; }

const Dtype* find_dtype(std::string_view name) {
  const Dtype* found = std::ranges::find(kDtypes, name, &Dtype::name);
  return found == std::end(kDtypes) ? nullptr : found;
}

const Dtype* find_dtype(int64_t code) {
  for (const Dtype& dtype : kDtypes) {
    if (code == (is_torch_code(code) ? static_cast<int64_t>(dtype.torch) : dtype.code)) return &dtype;
  }
  return nullptr;
}

at::ScalarType torch_dtype(int64_t code, std::string_view argument) {
  if (is_torch_code(code)) return static_cast<at::ScalarType>(code);
  const Dtype* dtype = find_dtype(code);
  ANYPU_EXPECT_OR(kType, dtype != nullptr, argument, " is ", code, ", which names no dtype");
  ANYPU_EXPECT_OR(kType, dtype->torch != at::ScalarType::Undefined, argument, " is ", dtype->name,
                  ", which has no PyTorch dtype");
  return dtype->torch;
}

at::Tensor as_float(const at::Tensor& tensor) { return tensor.to(at::kFloat); }

}  // namespace anypu::vendor_ops
