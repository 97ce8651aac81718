#pragma once

#include <optional>

#include "vendor_ops/framework/call.h"

// What the structs that the build generates from data/vendor_ops are made of.
namespace anypu::vendor_ops {

// One row of the table.
struct Schema {
  const char* text;
  const char* roles;
  const char* old_names;
  const char* chips;
  const char* elsewhere;
  const char* beyond_limits;
  // The overload that takes the same arguments, and then the tensors for the results.
  const Schema* out_form = nullptr;
};

// None reads as an undefined tensor or an empty list.
namespace read {

inline const c10::IValue& value(const Call& call, size_t index) { return call.arguments[index]; }
const Tensor& tensor(const Call& call, size_t index);
Tensors tensors(const Call& call, size_t index);
int64_t integer(const Call& call, size_t index);
std::optional<int64_t> optional_integer(const Call& call, size_t index);
std::vector<int64_t> integers(const Call& call, size_t index);
c10::SymInt symbol(const Call& call, size_t index);
std::vector<c10::SymInt> symbols(const Call& call, size_t index);
double real(const Call& call, size_t index);
std::optional<double> optional_real(const Call& call, size_t index);
bool flag(const Call& call, size_t index);
std::optional<bool> optional_flag(const Call& call, size_t index);
std::string_view text(const Call& call, size_t index);
std::optional<std::string_view> optional_text(const Call& call, size_t index);

}  // namespace read
}  // namespace anypu::vendor_ops
