#include "npu/executors/host/products.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include "base/instruction_set.h"
#include "torch_compat/onednn.h"

namespace anypu::npu {
namespace {

// Below these, preparing oneDNN's kernel costs more than it saves.
constexpr int64_t kFewestTerms = 1 << 24;
constexpr int64_t kShortestSide = 64;

bool onednn_is_faster() {
  static const bool beats_mkl = at::hasMKL() && at::hasMKLDNN() && is_amd_processor();
  return beats_mkl && instruction_set() == InstructionSet::kAvx512 && at::globalContext().userEnabledMkldnn();
}

bool is_plain_float(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat && !tensor.is_neg();
}

bool is_large_matrix(const at::Tensor& tensor) {
  return tensor.dim() == 2 && std::min(tensor.size(0), tensor.size(1)) >= kShortestSide &&
         is_plain_float(tensor);
}

bool is_one(const c10::IValue& factor) {
  return !factor.isComplexDouble() && factor.toScalar().toDouble() == 1;
}

}  // namespace

bool multiply_with_onednn(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const bool has_out = op.schema().arguments().back().is_out();
  const bool has_bias = stack.size() > 3;
  const at::Tensor& a = stack[has_bias ? 1 : 0].toTensor();
  const at::Tensor& b = stack[has_bias ? 2 : 1].toTensor();
  if (!is_large_matrix(a) || !is_large_matrix(b) || a.size(1) != b.size(0) ||
      a.numel() * b.size(1) < kFewestTerms || !onednn_is_faster())
    return false;
  const std::array sizes{a.size(0), b.size(1)};
  const at::Tensor& first = stack[0].toTensor();
  if (has_bias && !(is_plain_float(first) && at::is_expandable_to(first.sizes(), sizes) && is_one(stack[3]) &&
                    is_one(stack[4])))
    return false;

  at::Tensor result = has_out ? stack.back().toTensor() : at::empty(sizes, at::kFloat);
  if (!is_plain_float(result) || result.sizes() != c10::IntArrayRef(sizes) || !result.is_contiguous() ||
      result.is_alias_of(a) || result.is_alias_of(b) || result.is_alias_of(first))
    return false;
  if (has_bias) result.copy_(first);
  at::native::mkldnn_matmul(a, b, result, /*beta=*/has_bias ? 1 : 0, /*alpha=*/1);
  stack = {std::move(result)};
  return true;
}

}  // namespace anypu::npu
