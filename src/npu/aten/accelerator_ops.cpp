// Operators that behave differently on accelerators than on the CPU, composed from ones that the CPU has.

#include <ATen/ScalarOps.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/one_hot_native.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/searchsorted.h>

#include "npu/aten/composing.h"
#include "npu/aten/registration.h"
#include "npu/handles.h"
#include "npu/kernels/library.h"

namespace anypu::npu {
namespace {

using at::Tensor;

// The CPU's kernel takes no generator, so it would draw from the CPU's.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double probability, std::optional<bool> train) {
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  const double kept = 1 - probability;
  Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept);
  return {input.mul(mask).mul_(at::native::wrapped_scalar_tensor(kept == 0 ? 0 : 1 / kept)), mask};
}

// With a promised size nothing has to wait, and the stream checks the promise.
Tensor repeat_indices(const Tensor& repeats, std::optional<int64_t> size) {
  if (!size || repeats.numel() == 0)
    return run_plain_kernel("aten::repeat_interleave", "Tensor", repeats, size);
  TORCH_CHECK(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat");
  TORCH_CHECK(repeats.scalar_type() == at::kLong || repeats.scalar_type() == at::kInt,
              "repeats has to be Long or Int tensor");
  const Tensor ends = repeats.cumsum(0);
  at::_assert_async(ends[-1].eq(*size).logical_and_(repeats.min().ge(0)),
                    "repeat_interleave: the repeats are negative or do not add up to output_size");
  return at::searchsorted(ends, at::arange(*size, ends.options()), repeats.scalar_type() == at::kInt,
                          /*right=*/true);
}

// Frameworks count tokens per expert with it, and the CPU takes only floating input.
Tensor histc(const Tensor& self, int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  if (!at::isIntegralType(self.scalar_type(), /*includeBool=*/false)) {
    return run_plain_kernel("aten::histc", "", self, bins, min, max);
  }
  const Tensor exact = self.new_empty(self.sizes(), at::kDouble).copy_(self);
  return run_plain_kernel("aten::histc", "", exact, bins, min, max).to(self.scalar_type());
}

// A card also takes int32, and answers in kind.
Tensor one_hot_on_card(const Tensor& labels, int64_t classes) {
  if (labels.scalar_type() != at::kInt) return at::native::one_hot(labels, classes);
  return at::native::one_hot(labels.to(at::kLong), classes).to(at::kInt);
}

// A half-precision product may be asked for in float32, which is what it accumulates in.
Tensor widen(const Tensor& tensor, const Tensor& first, at::ScalarType dtype) {
  const at::ScalarType given = first.scalar_type();
  TORCH_CHECK(tensor.scalar_type() == given, "input dtypes must be the same, got ", given, " and ",
              tensor.scalar_type());
  TORCH_CHECK(dtype == given || (dtype == at::kFloat && (given == at::kHalf || given == at::kBFloat16)),
              "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
  return tensor.to(dtype);
}

Tensor mm_as(const Tensor& a, const Tensor& b, at::ScalarType dtype) {
  return widen(a, a, dtype).mm(widen(b, a, dtype));
}

Tensor bmm_as(const Tensor& a, const Tensor& b, at::ScalarType dtype) {
  return widen(a, a, dtype).bmm(widen(b, a, dtype));
}

Tensor addmm_as(const Tensor& self, const Tensor& a, const Tensor& b, at::ScalarType dtype,
                const at::Scalar& beta, const at::Scalar& alpha) {
  return at::addmm(self.to(dtype), widen(a, a, dtype), widen(b, a, dtype), beta, alpha);
}

Tensor baddbmm_as(const Tensor& self, const Tensor& a, const Tensor& b, at::ScalarType dtype,
                  const at::Scalar& beta, const at::Scalar& alpha) {
  return at::baddbmm(self.to(dtype), widen(a, a, dtype), widen(b, a, dtype), beta, alpha);
}

template <auto Function>
void fill_in_with_out(const std::string& name) {
  fill_in(name.c_str(), torch::CppFunction(TORCH_FN(Function)));
  fill_in((name + "_out").c_str(), torch::CppFunction(TORCH_FN(IntoOut<Function>::call)));
}

}  // namespace

void register_accelerator_ops() {
  kernel_library()
      .impl("repeat_interleave.Tensor", TORCH_FN(repeat_indices))
      .impl("histc", TORCH_FN(histc))
      .impl("histc.out", TORCH_FN(IntoOut<histc>::call));
  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    if (chip().is_card()) kernel_library("aten", key).impl("one_hot", TORCH_FN(one_hot_on_card));
  }
  fill_in("native_dropout", torch::CppFunction(TORCH_FN(dropout)));
  fill_in_with_out<mm_as>("mm.dtype");
  fill_in_with_out<bmm_as>("bmm.dtype");
  fill_in_with_out<addmm_as>("addmm.dtype");
  fill_in_with_out<baddbmm_as>("baddbmm.dtype");
}

}  // namespace anypu::npu
