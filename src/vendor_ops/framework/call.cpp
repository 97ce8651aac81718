#include "vendor_ops/framework/call.h"

#include <algorithm>
#include <map>

#include <ATen/core/dispatch/Dispatcher.h>

namespace anypu::vendor_ops {
namespace {

constexpr int64_t kFirstVendorCode = 256;
const std::map<int64_t, at::ScalarType> kVendorDtypes{
    {256, at::kFloat},        {257, at::kHalf},          {258, at::kChar},          {259, at::kInt},
    {260, at::kByte},         {262, at::kShort},         {263, at::kUInt16},        {264, at::kUInt32},
    {265, at::kLong},         {266, at::kUInt64},        {267, at::kDouble},        {268, at::kBool},
    {272, at::kComplexFloat}, {273, at::kComplexDouble}, {283, at::kBFloat16},      {289, at::kComplexHalf},
    {291, at::kFloat8_e5m2},  {292, at::kFloat8_e4m3fn}, {293, at::kFloat8_e8m0fnu}};

}  // namespace

size_t Call::index_of(std::string_view name) const {
  const auto& all = schema->arguments();
  return std::ranges::find(all, name, &c10::Argument::name) - all.begin();
}

bool Call::takes(std::string_view name) const { return index_of(name) < arguments.size(); }

const c10::IValue& Call::operator[](std::string_view name) const { return arguments.at(index_of(name)); }

Tensor Call::tensor(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  return value.isNone() ? Tensor() : value.toTensor();
}

std::vector<Tensor> Call::tensors(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  return value.isNone() ? std::vector<Tensor>() : value.toTensorVector();
}

std::vector<int64_t> Call::integers(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  return value.isNone() ? std::vector<int64_t>() : value.toIntVector();
}

int64_t Call::integer(std::string_view name, int64_t fallback) const {
  const c10::IValue& value = (*this)[name];
  return value.isNone() ? fallback : value.toInt();
}

bool Call::flag(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  return !value.isNone() && value.toBool();
}

double Call::real(std::string_view name) const { return (*this)[name].toScalar().toDouble(); }

const std::string& Call::text(std::string_view name) const { return (*this)[name].toStringRef(); }

at::ScalarType Call::dtype(std::string_view name) const {
  const int64_t code = integer(name);
  if (code >= 0 && code < static_cast<int64_t>(at::ScalarType::Undefined)) {
    return static_cast<at::ScalarType>(code);
  }
  const auto found = kVendorDtypes.find(code);
  ANYPU_EXPECT_OR(kType, *this, found != kVendorDtypes.end(), name, " is ", code, ", which ",
                  code < kFirstVendorCode ? "names no dtype" : "has no PyTorch dtype");
  return found->second;
}

const Tensor& Call::result(size_t index) const { return results.at(index).toTensor(); }

Tensor Call::floating(std::string_view name) const {
  Tensor value = tensor(name);
  ANYPU_EXPECT(*this, value.defined(), name, " is required");
  const at::ScalarType type = value.scalar_type();
  ANYPU_EXPECT_OR(kType, *this, type == at::kFloat || type == at::kHalf || type == at::kBFloat16, name,
                  " must be float16, bfloat16 or float32, but is ", type);
  return value;
}

Tensor Call::indices(std::string_view name) const {
  Tensor value = tensor(name);
  ANYPU_EXPECT(*this, value.defined(), name, " is required");
  ANYPU_EXPECT_OR(kType, *this, value.scalar_type() == at::kInt || value.scalar_type() == at::kLong, name,
                  " must be int32 or int64, but is ", value.scalar_type());
  return value;
}

void Call::expect_shape(std::string_view name, c10::SymIntArrayRef shape) const {
  const Tensor value = tensor(name);
  ANYPU_EXPECT(*this, value.defined(), name, " is required");
  ANYPU_EXPECT(*this, value.sym_sizes() == shape, name, " must have the shape ", shape, ", but has ",
               value.sym_sizes());
}

void Call::expect_same_dtype(std::string_view name, std::string_view other) const {
  const at::ScalarType actual = tensor(name).scalar_type();
  const at::ScalarType wanted = tensor(other).scalar_type();
  ANYPU_EXPECT_OR(kType, *this, actual == wanted, name, " must have the dtype of ", other, ", ", wanted,
                  ", but is ", actual);
}

void Call::expect_absent(std::initializer_list<std::string_view> names, const char* why) const {
  for (const std::string_view name : names) {
    if (!takes(name)) continue;
    const c10::IValue& value = (*this)[name];
    const bool absent = value.isNone() || (value.isList() && value.toListRef().empty());
    ANYPU_EXPECT_SUPPORTED(*this, absent, name, " is not supported: ", why);
  }
}

Values Call::call(const char* name,
                  std::initializer_list<std::pair<std::string_view, c10::IValue>> given) const {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  Values stack;
  for (const c10::Argument& argument : op.schema().arguments()) {
    const auto* found =
        std::ranges::find_if(given, [&](const auto& pair) { return pair.first == argument.name(); });
    if (found != given.end()) {
      stack.push_back(found->second);
    } else {
      stack.push_back(takes(argument.name()) ? (*this)[argument.name()] : argument.default_value().value());
    }
  }
  op.callBoxed(&stack);
  return stack;
}

Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape, std::optional<at::ScalarType> dtype) {
  return like.new_empty_symint(shape, like.options().dtype(dtype.value_or(like.scalar_type())));
}

Tensor allocate(const Tensor& like) { return allocate(like, like.sym_sizes()); }

Tensor as_float(const Tensor& tensor) { return tensor.to(at::kFloat); }

}  // namespace anypu::vendor_ops
