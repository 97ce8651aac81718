#pragma once

#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "npu/kernels/generator.h"

namespace anypu::vendor_ops {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Values = std::vector<c10::IValue>;
using NamedValues = std::vector<std::pair<std::string_view, c10::IValue>>;

struct Group;
struct Overload;

// One call of a vendor operator. Operators see it through the struct that their schema gives.
struct Call {
  const c10::IValue& argument(std::string_view name) const;
  // Calls another operator. What `given` lacks is this call's argument of the same name, or else the default.
  Values call(const char* name, const NamedValues& given) const;

  const Overload* overload;
  Values arguments;

  // These exist only while the work runs, and only if the operator asks for them.
  npu::RandomDraw numbers;
  const Group* group = nullptr;
  Tensor workspace;
};

// Whether it has no values, as on the meta device and in a compiler's trace.
inline bool is_abstract(const Tensor& tensor) { return tensor.storage().device_type() == at::kMeta; }

}  // namespace anypu::vendor_ops
