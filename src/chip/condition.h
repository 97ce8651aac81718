#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "chip/value.h"

namespace anypu::chip {

// A question about a call, written as a Python expression over its arguments' names, such as
// "self.dtype == int16 and any(tensors.dim > 5)". CONTRIBUTING.md lists what it may hold.
struct Condition {
  // It borrows the text. Throws std::invalid_argument.
  explicit Condition(std::string_view text);

  // False also if the answer depends on something unknown.
  bool holds(const Arguments& arguments) const;

  // The arguments that it names.
  std::vector<std::string_view> names;
  bool reads_requires_grad = false;
  std::function<Value(const Arguments&)> evaluate;
};

}  // namespace anypu::chip
