#pragma once

#include <string_view>
#include <vector>

// Note [Half precision]: a card multiplies and sums float16 and bfloat16 in float32, and rounds once. Some of
// PyTorch's CPU kernels round at every step, are slow without instructions for these types, or do not take
// them. For such an operator the host executor widens the operands, runs the float32 kernel and rounds its
// results. The wide copies are the stream's scratch, and never device memory.
namespace anypu::npu {

struct Widening {
  // Arguments that may be float32 beside half-precision ones. Any other mix is left to the plain kernel,
  // which promotes or refuses it.
  std::vector<std::string_view> mixed;
  // For each result, "float32" or the argument whose dtype it has. The rest have the half type.
  std::vector<std::string_view> results;
  // Where the plain kernel is only wrong with a certain argument, its name. That counts unless it is None,
  // false or a number that the half type holds exactly.
  std::string_view only_with;
  // With float32 weights, the plain kernel computes these in float32 by itself if they are contiguous.
  std::vector<std::string_view> left_narrow;
  // Neither the CPU nor a card takes bfloat16.
  bool only_float16 = false;
  // A softmax of half precision whose result is float32, or its gradient.
  bool only_between_dtypes = false;
};

// By the name of an operator, such as "aten::index_add_". Null if its plain kernel is right.
const Widening* widening_of(std::string_view name);

}  // namespace anypu::npu
