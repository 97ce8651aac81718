#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "npu/errors.h"

namespace anypu::vendor_ops {

using namespace npu;
using at::Tensor;
using Values = std::vector<c10::IValue>;

// One call of a vendor operator. Arguments go by the names in its schema.
struct Call {
  const c10::IValue& operator[](std::string_view name) const;
  size_t index_of(std::string_view name) const;
  bool takes(std::string_view name) const;

  // None reads as an undefined tensor, an empty list, false or the fallback.
  Tensor tensor(std::string_view name) const;
  std::vector<Tensor> tensors(std::string_view name) const;
  std::vector<int64_t> integers(std::string_view name) const;
  int64_t integer(std::string_view name, int64_t fallback = 0) const;
  bool flag(std::string_view name) const;
  double real(std::string_view name) const;
  const std::string& text(std::string_view name) const;
  // Takes PyTorch's codes and, from 256, the vendor's.
  at::ScalarType dtype(std::string_view name) const;
  const Tensor& result(size_t index) const;

  // The tensor, after checking that it is float16, bfloat16 or float32.
  Tensor floating(std::string_view name) const;
  // The tensor, after checking that it is int32 or int64.
  Tensor indices(std::string_view name) const;
  void expect_shape(std::string_view name, c10::SymIntArrayRef shape) const;
  void expect_same_dtype(std::string_view name, std::string_view other) const;
  // Refuses the arguments that are not None.
  void expect_absent(std::initializer_list<std::string_view> names, const char* why) const;

  // Calls another vendor operator. What `given` lacks comes from this call's argument of the same name, or
  // else from the default.
  Values call(const char* name, std::initializer_list<std::pair<std::string_view, c10::IValue>> given) const;

  const c10::FunctionSchema* schema;
  Values arguments;
  Values results;
};

// A new contiguous tensor on the same device, by default of the same dtype.
Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape, std::optional<at::ScalarType> dtype = {});
Tensor allocate(const Tensor& like);

// The tensor itself if it is float32 already, so never write to the result.
Tensor as_float(const Tensor& tensor);

}  // namespace anypu::vendor_ops

#define ANYPU_EXPECT_OR(code, call, condition, ...) \
  TORCH_CHECK(condition, (call).schema->name(), ": ", __VA_ARGS__, ops_error(ErrorCode::code))
#define ANYPU_EXPECT(...) ANYPU_EXPECT_OR(kParam, __VA_ARGS__)
#define ANYPU_EXPECT_SUPPORTED(...) ANYPU_EXPECT_OR(kNotSupported, __VA_ARGS__)
// For `compute`, whose errors the stream puts the operator's name on.
#define ANYPU_EXPECT_VALUE(condition, ...) TORCH_CHECK(condition, __VA_ARGS__, ops_error(ErrorCode::kValue))
