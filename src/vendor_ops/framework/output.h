#pragma once

#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace anypu::vendor_ops {

// What one result of a call will be. Tensors are contiguous.
struct Output {
  enum class Kind { kTensor, kList, kValue, kSeed, kOffset };

  static Output tensor(c10::SymIntArrayRef shape, at::ScalarType dtype);
  // None for an undefined tensor.
  static Output like(const at::Tensor& model);
  static Output list(std::vector<Output> members);
  static Output known(c10::IValue value);
  // The two halves of the name of the launch's random numbers, or `otherwise` if it draws none.
  static Output seed(int64_t otherwise);
  static Output offset(int64_t otherwise);

  Kind kind = Kind::kTensor;
  c10::SymDimVector shape;
  at::ScalarType dtype = at::ScalarType::Undefined;
  std::vector<Output> members;
  c10::IValue value;
};
using Outputs = std::vector<Output>;

// One way in which DTensor may divide a call among ranks.
struct Split {
  static constexpr int64_t kReplicated = -1;
  // The ranks' results add up to the whole.
  static constexpr int64_t kPartial = -2;

  // The dimension along which each of these is divided. Other arguments are replicated.
  std::vector<std::pair<std::string, int64_t>> arguments;
  // A dimension or one of the constants, for each result.
  std::vector<int64_t> results;
  // An integer argument that is the size of what is divided, such as the number of heads, if there is one.
  std::string counted_by;
};
using Splits = std::vector<Split>;

}  // namespace anypu::vendor_ops
