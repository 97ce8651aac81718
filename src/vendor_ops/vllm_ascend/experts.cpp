// Substitutes for vllm-ascend's own kernels for experts.

#include "npu/device/formats.h"
#include "vendor_ops/cores/expert_choice.h"
#include "vendor_ops/cores/gates.h"
#include "vendor_ops/cores/products.h"
#include "vendor_ops/cores/token_expansion.h"
#include "vendor_ops/vllm_ascend/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Define<PrivateCAscendMoeGatingTopK> kOwnGatingTopK({
    .contract = R"(x: float[tokens, experts], bias_opt: x[experts], group_select_mode = 0|1, renorm = 0|1,
                   norm_type = 0|1 -> x[tokens, k], int32[tokens, k], float32[tokens, experts])",
    .check = [](const auto& a, Sizes&) { ExpertChoice(a, a.bias_opt).check(); },
    .reference = [](const auto& a) { return ExpertChoice(a, a.bias_opt).results(); },
});

const Define<PrivateCAscendNpuMoeInitRoutingCustom> kOwnInitRouting({
    .contract = TokenExpansion::kContract,
    .prepare = [](const auto& a) { return TokenExpansion(a).outputs(); },
    .compute = [](const auto& a, Results out) { TokenExpansion(a).compute(out); },
    .indices = [](const auto& a, Results out) { TokenExpansion(a).write_indices(out); },
});

// Unlike the vendor's, its mode 1 takes halves, and a limit of 0 clamps nothing.
Requantization requantization_of(const PrivateCAscendNpuDequantSwigluQuant& a) {
  const int64_t mode = a.swiglu_mode == 1 ? 2 : 0;
  ANYPU_EXPECT(a.swiglu_mode <= 1, "swiglu_mode must be 0 or 1, but is ", a.swiglu_mode);
  return {a, Gate::of_mode(mode, a.activate_left, a.clamp_limit, a.glu_alpha, a.glu_bias),
          *find_dtype("int8")};
}

const Define<PrivateCAscendNpuDequantSwigluQuant> kOwnDequantSwigluQuant({
    .contract = Requantization::kContract,
    .prepare = [](const auto& a) { return requantization_of(a).outputs(); },
    .reference = [](const auto& a) { return requantization_of(a).results(); },
});

// The two differ in whether the weights are one tensor or a list.
template <typename Arguments>
Operator<Arguments> gated_product() {
  static constexpr auto factors_of = [](const Arguments& a) {
    return std::pair(Factor(Factor::kLeft, "x", a.x).scale_by("x_scale", a.x_scale),
                     GroupFactors("weight", a.weight).scale_by("weight_scale", a.weight_scale));
  };
  return {
      .contract = R"(x: int8[rows, inner], weight: int8, weight_scale: float, x_scale: float32[rows],
                     group_list: int64, unsupported('anypu has it only for symmetric int8': bias, offset))",
      .prepare = [](const Arguments& a) -> Outputs {
        const auto [x, weights] = factors_of(a);
        ANYPU_EXPECT(weights.all[0].has_scale(), "weight_scale must not be empty");
        const c10::SymDimVector shape = Gate().shape_for(products::shape_of(x, weights, a.group_list));
        return {Output::tensor(shape, at::kChar), Output::tensor({shape[0]}, at::kFloat),
                Output::tensor({shape[0]}, at::kFloat)};
      },
      .facts = [](const Arguments& a) -> Facts {
        const Tensor first = at::TensorList(a.weight)[0];
        return {{"weight_is_plain", fact(!is_abstract(first) && !npu::private_format_of(first))}};
      },
      .reference = [](const Arguments& a) -> Tensors {
        const auto [x, weights] = factors_of(a);
        const Tensor product =
            products::multiply(x, weights, {}, read_groups("group_list", a.group_list, kTotals, a.x.size(0)));
        const auto [values, scales] =
            quantization::by_rows(Gate{.limit = a.swiglu_limit}(product), *find_dtype("int8"));
        return {values, scales, scales.new_zeros(scales.sizes())};
      },
  };
}

const Define kOwnGatedProduct(gated_product<PrivateCAscendGroupedMatmulSwigluQuantWeightNz>());
const Define kOwnGatedProductOfList(
    gated_product<PrivateCAscendGroupedMatmulSwigluQuantWeightNzTensorList>());

}  // namespace
}  // namespace anypu::vendor_ops
