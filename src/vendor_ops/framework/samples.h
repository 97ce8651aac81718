#pragma once

#include <map>

#include "vendor_ops/framework/overload.h"

// Calls that a contract allows, and calls that it rules out, for the tests.
namespace anypu::vendor_ops {

struct Sample {
  // Tensors are on the meta device. An argument that the contract does not mention is left out.
  std::map<std::string, c10::IValue> arguments;
  // Changes to one argument, each of which the operator must refuse.
  std::vector<std::pair<std::string, c10::IValue>> mistakes;
};

// One for each form of the contract. Labels get small even sizes, all different, unless `sizes` has them.
std::vector<Sample> samples_of(const Overload& overload, const std::map<std::string, int64_t>& sizes);

}  // namespace anypu::vendor_ops
