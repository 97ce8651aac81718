#include "distributed/rules.h"

#include "collectives/reduce.h"

namespace anypu::distributed {
namespace {

using collectives::DataType;
using collectives::Reduction;

bool is_listed(std::string_view list, std::string_view name) {
  for (size_t at = list.find(name); at != std::string_view::npos; at = list.find(name, at + 1)) {
    const size_t end = at + name.size();
    if ((at == 0 || list[at - 1] == ' ') && (end == list.size() || list[end] == ' ')) return true;
  }
  return false;
}

bool is_allowed(std::string_view list, std::string_view name) {
  return list.empty() || is_listed(list, name);
}

Reduction engine_reduction(c10d::ReduceOp::RedOpType op) {
  switch (op) {
    case c10d::ReduceOp::SUM:
    case c10d::ReduceOp::PREMUL_SUM:
      return Reduction::kSum;
    case c10d::ReduceOp::AVG:
      return Reduction::kAverage;
    case c10d::ReduceOp::PRODUCT:
      return Reduction::kProduct;
    case c10d::ReduceOp::MIN:
      return Reduction::kMin;
    case c10d::ReduceOp::MAX:
      return Reduction::kMax;
    case c10d::ReduceOp::BAND:
      return Reduction::kAnd;
    case c10d::ReduceOp::BOR:
      return Reduction::kOr;
    case c10d::ReduceOp::BXOR:
      return Reduction::kXor;
    default:
      return Reduction::kNone;
  }
}

}  // namespace

DataType engine_type(at::ScalarType dtype) {
  static constexpr std::pair<at::ScalarType, DataType> kTypes[] = {
      {at::kFloat, DataType::kFloat32},
      {at::kBFloat16, DataType::kBFloat16},
      {at::kHalf, DataType::kFloat16},
      {at::kLong, DataType::kInt64},
      {at::kInt, DataType::kInt32},
      {at::kByte, DataType::kUInt8},
      {at::kDouble, DataType::kFloat64},
      {at::kBool, DataType::kBool},
      {at::kChar, DataType::kInt8},
      {at::kShort, DataType::kInt16},
      {at::kUInt16, DataType::kUInt16},
      {at::kUInt32, DataType::kUInt32},
      {at::kUInt64, DataType::kUInt64},
      {at::kComplexHalf, DataType::kComplex32},
      {at::kComplexFloat, DataType::kComplex64},
      {at::kComplexDouble, DataType::kComplex128},
      {at::kFloat8_e4m3fn, DataType::kFloat8E4M3},
      {at::kFloat8_e5m2, DataType::kFloat8E5M2},
  };
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == dtype) return ours;
  }
  return DataType::kBytes;
}

Rules::Rules(std::string backend, c10::DeviceType device_type, const chip::CollectiveRules& limits)
    : backend_(std::move(backend)), device_type_(device_type), limits_(limits) {}

void Rules::check_operation(const char* operation) const {
  require(is_allowed(limits_.operations, operation), operation, ErrorCode::kNotSupported,
          "not supported; there are only: ", limits_.operations);
}

void Rules::check_buffer(const char* operation, const at::Tensor& tensor) const {
  check_tensor(operation, tensor);
  require(limits_.strided || tensor.is_contiguous(), operation, ErrorCode::kType,
          "Tensors must be contiguous, but got sizes ", tensor.sizes(), " and strides ", tensor.strides());
}

void Rules::check_tensor(const char* operation, const at::Tensor& tensor) const {
  require(tensor.device().type() == device_type_ && tensor.layout() == at::kStrided && !tensor.is_nested(),
          operation, ErrorCode::kType, "expected a dense ", device_type_, " tensor, but got a ",
          tensor.layout(), " one on ", tensor.device());
  require(is_allowed(limits_.moved_types, name_of(engine_type(tensor.scalar_type()))), operation,
          ErrorCode::kNotSupported, "Unsupported data type ", tensor.scalar_type());
}

Reduction Rules::check_reduction(const char* operation, const c10d::ReduceOp& op,
                                 at::ScalarType dtype) const {
  const Reduction reduction = engine_reduction(op.op_);
  const bool scales = op.op_ == c10d::ReduceOp::PREMUL_SUM;
  const std::string_view op_name = scales ? "PREMUL_SUM" : name_of(reduction);
  const DataType type = engine_type(dtype);
  require(is_allowed(limits_.reductions, op_name), operation, ErrorCode::kNotSupported,
          "Cannot use ReduceOp.", op_name, " on this chip; there are: ", limits_.reductions);
  const bool widens = std::string_view(operation).find("reduce_scatter") == std::string_view::npos;
  require(is_allowed(limits_.reduced_types, name_of(type)) ||
              (widens && is_listed(limits_.widened_types, name_of(type))),
          operation, ErrorCode::kNotSupported, "Unsupported data type ", dtype, ": this chip reduces only ",
          limits_.reduced_types);
  require(find_reduce_kernel(type, reduction) != nullptr && (!scales || at::isFloatingType(dtype)), operation,
          ErrorCode::kNotSupported, "ReduceOp.", op_name, " is not defined for ", dtype);
  return reduction;
}

void Rules::raise(const collectives::GroupError& error) const {
  C10_THROW_ERROR(DistBackendError, backend_ + ": " + error.what() + closing_line(ErrorCode::kHccl));
}

void Rules::refuse(const char* operation, ErrorCode code, const std::string& reason) const {
  TORCH_CHECK(false, backend_, " ", operation, ": ", reason, closing_line(code));
}

std::string Rules::closing_line(ErrorCode code) const {
  return device_type_ == c10::kCPU ? "" : error_line(ErrorModule::kDist, code);
}

}  // namespace anypu::distributed
