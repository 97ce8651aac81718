#include "vendor_ops/framework/call.h"

#include <algorithm>
#include <cstring>

#include <ATen/core/dispatch/Dispatcher.h>

#include "npu/errors.h"
#include "vendor_ops/framework/arguments.h"
#include "vendor_ops/framework/overload.h"

namespace anypu::vendor_ops {

void refuse(ErrorCode code, const std::string& reason) {
  throw Refusal({__func__, __FILE__, __LINE__}, reason + npu::ops_error(code));
}

const c10::IValue& Call::argument(std::string_view name) const { return arguments.at(overload->find(name)); }

// By name, since the program may have defined that operator anew.
Values Call::call(const char* name, const NamedValues& given) const {
  const char* dot = std::strchr(name, '.');
  const auto op = dot == nullptr ? c10::Dispatcher::singleton().findSchemaOrThrow(name, "")
                                 : c10::Dispatcher::singleton().findSchemaOrThrow(
                                       std::string(name, dot).c_str(), dot + 1);
  Values stack;
  stack.reserve(op.schema().arguments().size());
  for (const c10::Argument& argument : op.schema().arguments()) {
    // The vendor registers an argument that it declares as `self` under the other name.
    const std::string_view wanted = argument.name() == "self" ? "input" : std::string_view(argument.name());
    if (const auto found = std::ranges::find(given, wanted, &NamedValues::value_type::first);
        found != given.end()) {
      stack.push_back(found->second);
    } else if (const int own = overload->find(wanted); own != kNoArgument) {
      stack.push_back(arguments[own]);
    } else {
      TORCH_CHECK(argument.default_value(), overload->name, " calls ", name, ", and has no value for its ",
                  argument.name());
      stack.push_back(*argument.default_value());
    }
  }
  op.callBoxed(&stack);
  return stack;
}

namespace read {

const Tensor& tensor(const Call& call, size_t index) {
  static const Tensor& none = *new Tensor();
  return value(call, index).isNone() ? none : value(call, index).toTensor();
}

Tensors tensors(const Call& call, size_t index) {
  return value(call, index).isNone() ? Tensors() : value(call, index).toTensorVector();
}

int64_t integer(const Call& call, size_t index) { return value(call, index).toInt(); }

std::optional<int64_t> optional_integer(const Call& call, size_t index) {
  return value(call, index).isNone() ? std::nullopt : std::optional(integer(call, index));
}

std::vector<int64_t> integers(const Call& call, size_t index) {
  return value(call, index).isNone() ? std::vector<int64_t>() : value(call, index).toIntVector();
}

c10::SymInt symbol(const Call& call, size_t index) { return value(call, index).toSymInt(); }

std::vector<c10::SymInt> symbols(const Call& call, size_t index) {
  std::vector<c10::SymInt> all;
  if (value(call, index).isNone()) return all;
  for (const c10::IValue& member : value(call, index).toListRef()) all.push_back(member.toSymInt());
  return all;
}

double real(const Call& call, size_t index) { return value(call, index).toScalar().toDouble(); }

std::optional<double> optional_real(const Call& call, size_t index) {
  return value(call, index).isNone() ? std::nullopt : std::optional(real(call, index));
}

bool flag(const Call& call, size_t index) { return value(call, index).toBool(); }

std::optional<bool> optional_flag(const Call& call, size_t index) {
  return value(call, index).isNone() ? std::nullopt : std::optional(flag(call, index));
}

std::string_view text(const Call& call, size_t index) { return value(call, index).toStringRef(); }

std::optional<std::string_view> optional_text(const Call& call, size_t index) {
  return value(call, index).isNone() ? std::nullopt : std::optional(text(call, index));
}

}  // namespace read
}  // namespace anypu::vendor_ops
