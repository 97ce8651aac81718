#include "npu/executors/host/widening.h"

#include <algorithm>
#include <utility>

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_unique.h>
#include <ATen/ops/embedding_dense_backward.h>

namespace anypu::npu {
namespace {

bool is_among(const std::vector<std::string_view>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

bool has_own_floats(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  return value.toTensor().is_floating_point() && !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

// The half type of a call whose floating operands all have it, but for those that may be float32.
std::optional<at::ScalarType> common_half_type(const Widening& rule, const c10::FunctionSchema& schema,
                                               const torch::jit::Stack& stack) {
  std::optional<at::ScalarType> half;
  for (size_t i = 0; i < stack.size(); ++i) {
    if (stack[i].isComplexDouble() || (stack[i].isTensor() && stack[i].toTensor().is_complex()))
      return std::nullopt;
    if (!has_own_floats(stack[i])) continue;
    const at::ScalarType dtype = stack[i].toTensor().scalar_type();
    if (dtype == at::kFloat && is_among(rule.mixed, schema.arguments()[i].name())) continue;
    if (!is_half(dtype) || dtype != half.value_or(dtype)) return std::nullopt;
    half = dtype;
  }
  return half;
}

bool is_needed(const Widening& rule, const c10::FunctionSchema& schema, const torch::jit::Stack& stack,
               at::ScalarType half) {
  if (rule.only_float16 && half != at::kHalf) return false;
  if (rule.only_with.empty()) return true;
  const std::optional<int> index = schema.argumentIndexWithName(rule.only_with);
  if (!index || stack[*index].isNone()) return false;
  const c10::IValue& value = stack[*index];
  if (value.isBool()) return value.toBool();
  if (value.isTensor()) return value.toTensor().defined();
  if (!value.isDouble() && !value.isInt()) return true;
  const auto number = static_cast<float>(value.toScalar().toDouble());
  return number != (half == at::kHalf ? static_cast<float>(at::Half(number))
                                      : static_cast<float>(at::BFloat16(number)));
}

// An argument such as sum's, that names the dtype of the result.
std::optional<int> dtype_argument(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  const std::optional<int> index = schema.argumentIndexWithName("dtype");
  return index && stack[*index].isInt() ? index : std::nullopt;
}

// The arguments of one call, with wide copies in the place of the narrow ones.
class WideArguments {
 public:
  WideArguments(const OperatorInfo& info, const torch::jit::Stack& narrow) : info_(info), narrow_(narrow) {}

  // Arguments beyond the operator's own are those of its `out=` form.
  bool is_written(size_t i) const { return i >= info_.arguments.size() || info_.writes(i, narrow_); }

  // Copies would hide from the kernel an overlap that it refuses.
  bool overlap_partly() const {
    for (size_t i = 0; i < narrow_.size(); ++i) {
      if (!has_own_floats(narrow_[i]) || !is_written(i)) continue;
      const at::Tensor& written = narrow_[i].toTensor();
      if (at::has_internal_overlap(written) == at::MemOverlap::Yes) return true;
      for (const c10::IValue& other : narrow_) {
        if (has_own_floats(other) &&
            at::get_overlap_status(written, other.toTensor()) == at::MemOverlapStatus::Partial)
          return true;
      }
    }
    return false;
  }

  torch::jit::Stack widen() {
    wide_ = narrow_;
    const bool leaves_some = kernel_widens_some();
    for (size_t i = 0; i < narrow_.size(); ++i) {
      if (!is_narrow(i) || (leaves_some && is_left_narrow(i))) continue;
      size_t first = 0;
      while (first < i && !is_same_tensor(first, i)) ++first;
      wide_[i] = first < i ? wide_[first] : widened(narrow_[i].toTensor());
    }
    return wide_;
  }

  void round_written() const {
    for (size_t i = 0; i < narrow_.size(); ++i) {
      if (!is_narrow(i) || !is_written(i)) continue;
      const at::Tensor& wide = wide_[i].toTensor();
      const at::Tensor& narrow = narrow_[i].toTensor();
      if (narrow.sizes() != wide.sizes())
        narrow.resize_(wide.sizes()).as_strided_(wide.sizes(), wide.strides());
      narrow.copy_(wide);
    }
  }

  // The narrow argument that a result stands for, or null.
  const c10::IValue* original_of(const at::Tensor& result) const {
    for (size_t i = 0; i < wide_.size(); ++i) {
      if (is_written(i) && wide_[i].isTensor() && wide_[i].toTensor().is_same(result)) return &narrow_[i];
    }
    return nullptr;
  }

 private:
  bool is_left_narrow(size_t i) const {
    return i < info_.arguments.size() && is_among(info_.widening->left_narrow, info_.arguments[i].name);
  }

  bool kernel_widens_some() const {
    if (info_.widening->left_narrow.empty() ||
        !has_own_floats(narrow_[info_.schema.argumentIndexWithName("weight").value()]))
      return false;
    for (size_t i = 0; i < narrow_.size(); ++i) {
      // An `out=` form would be given wide results.
      if (i < info_.arguments.size() && info_.schema.arguments()[i].is_out()) return false;
      if (is_left_narrow(i) && !(is_narrow(i) && narrow_[i].toTensor().is_contiguous())) return false;
    }
    return true;
  }

  bool is_narrow(size_t i) const {
    return has_own_floats(narrow_[i]) && is_half(narrow_[i].toTensor().scalar_type());
  }

  bool is_same_tensor(size_t first, size_t second) const {
    if (!is_narrow(first)) return false;
    const at::Tensor& one = narrow_[first].toTensor();
    const at::Tensor& other = narrow_[second].toTensor();
    return one.is_same(other) || (one.numel() > 0 && one.is_set_to(other) && one.is_neg() == other.is_neg());
  }

  const OperatorInfo& info_;
  const torch::jit::Stack& narrow_;
  torch::jit::Stack wide_;
};

at::ScalarType dtype_of_result(const Widening& rule, size_t result, const c10::FunctionSchema& schema,
                               const torch::jit::Stack& arguments, at::ScalarType half) {
  if (result >= rule.results.size()) return half;
  if (rule.results[result] == "float32") return at::kFloat;
  const c10::IValue& model = arguments[schema.argumentIndexWithName(rule.results[result]).value()];
  return has_own_floats(model) ? model.toTensor().scalar_type() : half;
}

bool call_softmax_between_dtypes(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const at::Tensor first = stack[0].toTensor();
  const bool is_forward = stack[2].isBool();
  if (is_forward ? !stack[2].toBool() || !is_half(first.scalar_type())
                 : first.scalar_type() != at::kFloat || stack[3].toScalarType() != at::kHalf)
    return false;
  at::Tensor out;
  if (is_forward) {
    stack[0] = widened(first);
    stack[2] = false;
  } else {
    stack[3] = at::kFloat;
    if (stack.size() > 4) out = std::exchange(stack[4], first.new_empty({0})).toTensor();
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  if (is_forward) return true;
  const at::Tensor wide = stack[0].toTensor();
  if (out.defined()) at::native::resize_output(out, wide.sizes());
  stack[0] = out.defined() ? out.copy_(wide) : wide.to(at::kHalf);
  return true;
}

}  // namespace

at::Tensor widened(const at::Tensor& tensor) {
  at::Tensor distinct = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  const at::Tensor wide = distinct.to(at::kFloat);
  return distinct.is_same(tensor) ? wide : wide.expand(tensor.sizes());
}

bool call_widened(const OperatorInfo& info, const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const Widening& rule = *info.widening;
  if (rule.only_between_dtypes) return call_softmax_between_dtypes(op, stack);
  const c10::FunctionSchema& schema = op.schema();
  const std::optional<at::ScalarType> half = common_half_type(rule, schema, stack);
  if (!half || !is_needed(rule, schema, stack, *half)) return false;
  const std::optional<int> named_dtype = dtype_argument(schema, stack);
  WideArguments arguments(info, stack);
  if ((named_dtype && stack[*named_dtype].toScalarType() != *half) || arguments.overlap_partly())
    return false;

  torch::jit::Stack results = arguments.widen();
  if (named_dtype) results[*named_dtype] = at::kFloat;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &results);
  arguments.round_written();
  for (size_t i = 0; i < results.size(); ++i) {
    if (!has_own_floats(results[i])) continue;
    const at::Tensor wide = results[i].toTensor();
    const c10::IValue* original = arguments.original_of(wide);
    results[i] = original != nullptr ? *original : wide.to(dtype_of_result(rule, i, schema, stack, *half));
  }
  stack = std::move(results);
  return true;
}

bool sum_embedding_rows(torch::jit::Stack& stack) {
  const at::Tensor& grad = stack[0].toTensor();
  const at::Tensor& indices = stack[1].toTensor();
  const bool takes_indices = indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt;
  if (!is_half(grad.scalar_type()) || !takes_indices || indices.numel() == 0) return false;
  const int64_t count = stack[2].toInt(), padding = stack[3].toInt();

  at::Tensor table = grad.new_zeros({count, grad.size(-1)});
  const auto [rows, places] = at::_unique(indices, /*sorted=*/false, /*return_inverse=*/true);
  const at::Tensor sums =
      at::embedding_dense_backward(widened(grad), places, rows.numel(), /*padding_idx=*/-1,
                                   /*scale_grad_by_freq=*/stack[4].toBool());
  table.index_copy_(0, rows.to(at::kLong), sums.to(grad.scalar_type()));
  if (padding >= 0 && padding < count) table[padding].zero_();
  stack = {std::move(table)};
  return true;
}

}  // namespace anypu::npu
