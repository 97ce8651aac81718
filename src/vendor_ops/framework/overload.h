#pragma once

#include <algorithm>
#include <memory>
#include <string>

#include <ATen/core/function_schema.h>
#include <c10/util/CallOnce.h>

#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {

struct Contract;
struct Gradient;
struct Limits;

inline constexpr int kNoArgument = -1;

// What an operator does with an argument. data/vendor_ops explains them.
enum class Role { kRead, kWrite, kUpdate, kPart, kLookup, kIndex, kHost, kLengths, kGroup, kPolled };

inline bool is_written(Role role) {
  return role == Role::kWrite || role == Role::kUpdate || role == Role::kPart || role == Role::kPolled;
}

// Whether the tensor stays with the caller, and is copied at the call.
inline bool is_on_host(Role role, const Tensor& tensor) {
  return role == Role::kHost || (role == Role::kLengths && tensor.is_cpu());
}

// A row of the table together with its definition. It lasts as long as the process.
struct Overload {
  Overload(const Schema& row, const Definition& definition);
  ~Overload();

  int find(std::string_view argument) const;
  const std::string& name_of(int argument) const { return schema.arguments()[argument].name(); }
  // Whether it is the `out` form of the definition's own schema.
  bool fills_out() const { return &row != definition.schema; }
  // The argument, or the member of `out`, that is this result.
  const c10::IValue& given_result(const Values& arguments, size_t result) const;
  // Whether it has no work, so that its results hold no values.
  bool only_allocates() const { return !definition.reference && !definition.compute && !definition.compose; }
  bool communicates() const { return std::ranges::count(roles, Role::kGroup) > 0; }

  // All are parsed on first use, so that switching on stays quick.
  const Contract& contract() const;
  const Gradient& gradient() const;
  const Limits& limits() const;

  const Schema& row;
  const Definition& definition;
  const c10::FunctionSchema schema;
  // As in "npu::npu_grouped_matmul.List".
  const std::string name;
  std::vector<Role> roles;
  // For each result, the argument that it is.
  std::vector<int> returned;
  // The argument whose members are the results.
  int out = kNoArgument;

  // PyTorch's compiler loses a write that the schema does not mark, and cannot trace an operator that returns
  // an argument. So such an operator calls one of this schema, which marks the writes and returns the rest.
  std::optional<c10::FunctionSchema> traceable;

 private:
  mutable c10::once_flag parsed_contract_, parsed_gradient_, parsed_limits_;
  mutable std::unique_ptr<Contract> contract_;
  mutable std::unique_ptr<Gradient> gradient_;
  mutable std::unique_ptr<Limits> limits_;
};

// Makes all checks that need no values, and says what the results will be. It leaves out those that are
// arguments, except for an overload that fills `out`.
Outputs describe(const Call& call);

// The Meta kernel: new tensors for the results, on the arguments' device.
Values empty_results(const Call& call);

// The ways in which DTensor may divide the call. Unless it communicates, it may also replicate everything.
Splits splits_of(const Call& call);

}  // namespace anypu::vendor_ops
