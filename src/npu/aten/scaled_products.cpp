// PyTorch's products of float8, which a card hands to the vendor's quantized ones. So they take that card's
// forms of scales. The chips' tables hold the refusals of calls that can be computed all the same.

#include <unordered_map>

#include <ATen/core/dispatch/Dispatcher.h>

#include "npu/aten/registration.h"
#include "npu/errors.h"
#include "npu/handles.h"
#include "npu/kernels/library.h"
#include "npu/planner/run_operator.h"

namespace anypu::npu {
namespace {

using at::Tensor;

// The arguments of either version. The second has lists of scales, and recipes that a card does not read.
class ScaledProduct {
 public:
  ScaledProduct(const c10::OperatorHandle& op, const torch::jit::Stack& stack)
      : schema_(op.schema()), values_(torch::jit::last(stack, schema_.arguments().size())) {}

  // Undefined if it is None, an empty list, or not in this version.
  Tensor operator[](const char* name) const {
    const c10::IValue given = value(name);
    if (given.isList()) return given.toListRef().empty() ? Tensor() : given.toListRef()[0].toTensor();
    return given.isNone() ? Tensor() : given.toTensor();
  }

  c10::IValue value(const char* name) const {
    const std::optional<int> index = schema_.argumentIndexWithName(name);
    return index ? values_[*index] : c10::IValue();
  }

  bool has_float8_factors() const {
    const auto is_float8 = [](const Tensor& factor) {
      return factor.scalar_type() == at::kFloat8_e4m3fn || factor.scalar_type() == at::kFloat8_e5m2;
    };
    return is_float8((*this)["self"]) && is_float8((*this)["mat2"]);
  }

 private:
  const c10::FunctionSchema& schema_;
  c10::ArrayRef<c10::IValue> values_;
};

// The arguments that are not named keep their defaults.
c10::IValue call_by_keywords(const char* name,
                             const std::unordered_map<std::string, c10::IValue>& arguments) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  torch::jit::Stack stack;
  for (const c10::Argument& argument : op.schema().arguments()) {
    const auto given = arguments.find(argument.name());
    stack.push_back(given != arguments.end() ? given->second : argument.default_value().value());
  }
  op.callBoxed(stack);
  return stack[0];
}

void replace_arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack, Tensor result) {
  torch::jit::drop(stack, op.schema().arguments().size());
  stack.emplace_back(std::move(result));
}

// A card would not make the product either, and PyTorch's kernel then raises or computes it.
bool is_beyond_the_card(const ScaledProduct& call) {
  const auto dtype = call.value("out_dtype").toOptional<at::ScalarType>();
  return !call.has_float8_factors() || call["scale_result"].defined() ||
         (dtype != at::kHalf && dtype != at::kBFloat16 && dtype != at::kFloat);
}

void check_scaled_product(const ScaledProduct& call) {
  const Tensor a = call["self"], b = call["mat2"], bias = call["bias"];
  for (const char* name : {"scale_a", "scale_b"}) {
    const Tensor scale = call[name];
    TORCH_CHECK(
        scale.defined() && (scale.scalar_type() == at::kFloat || scale.scalar_type() == at::kFloat8_e8m0fnu),
        name, " must be float32 or float8_e8m0 type", ops_error(ErrorCode::kType));
  }
  TORCH_CHECK(a.dim() == 2, "mat_a must be a matrix, but is ", a.sizes(), ops_error(ErrorCode::kParam));
  TORCH_CHECK(b.dim() == 2, "mat_b must be a matrix, but is ", b.sizes(), ops_error(ErrorCode::kParam));
  TORCH_CHECK(a.size(1) == b.size(0), "mat_a and mat_b shapes cannot be multiplied: ", a.sizes(), " and ",
              b.sizes(), ops_error(ErrorCode::kParam));
  TORCH_CHECK(!bias.defined() || bias.numel() == b.size(1), "Bias must be size ", b.size(1), ", but is ",
              bias.sizes(), ops_error(ErrorCode::kParam));
  const c10::IValue listed = call.value("contraction_dim");
  const std::vector<int64_t> dims = listed.isNone() ? std::vector<int64_t>() : listed.toIntVector();
  if (dims.empty()) return;
  TORCH_CHECK(dims.size() == 2, "contraction_dim must have exactly 2 elements, or none",
              ops_error(ErrorCode::kParam));
  TORCH_CHECK(a.size(dims[0]) == b.size(dims[1]), "mat_a and mat_b shapes cannot be multiplied along ",
              c10::IntArrayRef(dims), ops_error(ErrorCode::kParam));
}

void scaled_mm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const ScaledProduct call(op, *stack);
  if (is_beyond_the_card(call)) return run_operator(operator_info(op), *stack);
  check_scaled_product(call);
  // One scale, or a column and a row of them, become lists. Those of blocks keep their shapes.
  const Tensor a = call["scale_a"], b = call["scale_b"], bias = call["bias"];
  const auto is_list = [](const Tensor& scale, int64_t across, int64_t length) {
    return scale.scalar_type() == at::kFloat &&
           (scale.numel() == 1 || (scale.dim() == 2 && scale.size(across) == 1 && scale.numel() == length));
  };
  const bool are_lists = is_list(a, 1, call["self"].size(0)) && is_list(b, 0, call["mat2"].size(1));
  const c10::IValue result =
      call_by_keywords("npu::npu_quant_matmul", {{"x1", call["self"]},
                                                 {"x2", call["mat2"]},
                                                 {"pertoken_scale", are_lists ? a.flatten() : a},
                                                 {"scale", are_lists ? b.flatten() : b},
                                                 {"bias", bias.defined() ? bias.flatten() : c10::IValue()},
                                                 {"output_dtype", call.value("out_dtype")}});
  replace_arguments(op, *stack, result.toTensor());
}

// The first words of these errors are those that programs match, and they differ between the versions.
void check_grouped_product(const ScaledProduct& call, const std::string& name) {
  const bool is_second = name.ends_with("v2");
  const Tensor a = call["self"], b = call["mat2"], offsets = call["offs"];
  TORCH_CHECK_VALUE(call.has_float8_factors() && call["scale_a"].defined() && call["scale_b"].defined(),
                    "failed to find valid scaled gemm implementation: ", name,
                    " takes factors of float8, and a scale for each", ops_error(ErrorCode::kType));
  const auto expect = [](bool holds, const auto&... words) {
    TORCH_CHECK(holds, c10::str(words...), ops_error(ErrorCode::kParam));
  };
  for (const auto& [side, factor] : {std::pair("mat_a", a), std::pair("mat_b", b)}) {
    expect(factor.dim() == 2 || factor.dim() == 3, is_second ? "Input tensor " : "", side,
           is_second ? "" : " dimension", " must be 2D or 3D, but is ", factor.sizes());
  }
  for (const char* side : {"scale_a", "scale_b"}) {
    const Tensor scale = call[side];
    const bool has_exponents = scale.scalar_type() == at::kFloat8_e8m0fnu;
    expect(has_exponents || scale.scalar_type() == at::kFloat, side, " must be float32 or float8_e8m0fnu");
    expect(has_exponents || scale.dim() == 1 || scale.dim() == 2, side,
           " dimension must be 1D or 2D for fp8, but is ", scale.sizes());
  }
  expect(a.size(-1) == b.size(-2), "contraction dimension mismatch between mat_a and mat_b: ", a.sizes(),
         " and ", b.sizes());
  expect(!call["bias"].defined(), "NPU ", name, " does not support bias", is_second ? " parameter" : " yet");
  expect(!call["scale_result"].defined(), "NPU ", name, " does not support scale_result yet");
  expect(offsets.defined() == (a.dim() == 2 || b.dim() == 2),
         "offsets required when using 2D input tensor, and only then");
  expect(!offsets.defined() || offsets.dim() == 1, "offsets tensor must be 1D");
  expect(b.dim() == 3 && (a.dim() == 2 || b.size(0) > 1),
         "K_SPLIT (group_type=2) is not supported yet: mat_b must hold a matrix for each group");
  expect(a.dim() == 2, "a card's kernel takes only a matrix for mat_a, whose rows offs divides");
}

void scaled_grouped_mm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const ScaledProduct call(op, *stack);
  check_grouped_product(call, op.schema().name().substr(std::size("aten::") - 1));
  const auto list_of = [](const Tensor& tensor) { return c10::List<Tensor>({tensor}); };
  // The exponents of a single group need no dimension for the groups.
  const Tensor scale = call["scale_b"];
  const c10::IValue results = call_by_keywords(
      "npu::npu_grouped_matmul",
      {{"x", list_of(call["self"])},
       {"weight", list_of(call["mat2"])},
       {"per_token_scale", list_of(call["scale_a"])},
       {"scale", list_of(scale.dim() == 3 ? scale.unsqueeze(0) : scale)},
       {"group_list", call["offs"].to(at::kLong)},
       {"split_item", 2},
       {"group_type", 0},
       {"output_dtype", call.value("out_dtype").toOptional<at::ScalarType>().value_or(at::kBFloat16)}});
  replace_arguments(op, *stack, results.toListRef()[0].toTensor());
}

}  // namespace

void register_scaled_products() {
  for (const char* name : {"_scaled_grouped_mm", "_scaled_grouped_mm_v2"})
    fill_in(name, torch::CppFunction::makeFromBoxedFunction<&scaled_grouped_mm>());
  if (chip().series != "950") return;
  for (const std::string name : {"_scaled_mm", "_scaled_mm_v2"}) {
    if (c10::Dispatcher::singleton().findSchema({"aten::" + name, ""}))
      kernel_library().impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&scaled_mm>());
  }
}

}  // namespace anypu::npu
