#pragma once

#include <string_view>
#include <vector>

#include <ATen/core/ivalue.h>

#include "npu/kernels/alias.h"

namespace anypu::npu {

// Gives the outputs of a hot operator that has no C++ shape function, so that a new shape costs no extra run.
// `outputs` arrives with the layouts of an earlier call that differed only in sizes. A rule returns false for
// anything but plainly valid arguments, and the kernel then decides.
using ShapeRule = bool (*)(c10::ArrayRef<c10::IValue> arguments, std::vector<TensorLayout>& outputs);

// Null if the operator has none.
ShapeRule find_shape_rule(std::string_view name);

}  // namespace anypu::npu
