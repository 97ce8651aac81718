// The variants of SwiGLU that stand between quantized products.

#include <array>
#include <cmath>

#include "vendor_ops/cores/gates.h"
#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

template <typename Arguments>
Gate gate_of(const Arguments& a) {
  ANYPU_EXPECT(a.clamp_limit > 0 && std::isfinite(a.clamp_limit + a.glu_alpha + a.glu_bias),
               "clamp_limit must be positive, and it, glu_alpha and glu_bias must be finite");
  return Gate::of_mode(a.swiglu_mode, a.activate_left, a.clamp_limit, a.glu_alpha, a.glu_bias);
}

// The rows are the dimensions before the gate's. Those past the groups become zeros.
Tensor gated_in_groups(const Gate& gate, const Tensor& x, const Tensor& group_index) {
  const Tensor gated = gate(x).contiguous();
  if (!group_index.defined()) return gated;
  const Tensor rows = gated.unsqueeze(0).flatten(0, c10::maybe_wrap_dim(gate.dim, x.dim()));
  rows.slice(0, rows_in(read_groups("group_index", group_index, kSizes, rows.size(0)))).zero_();
  return gated;
}

Requantization requantization_of(const NpuDequantSwigluQuant& a) {
  const int64_t dim = a.activate_dim.value_or(-1);
  const int64_t mode = a.round_mode.value_or(0);
  ANYPU_EXPECT_SUPPORTED(dim == -1 || dim == a.x.dim() - 1,
                         "activate_dim is not supported but for its default");
  ANYPU_EXPECT_SUPPORTED(mode >= 0 && mode <= 2, "round_mode is not supported but for 0, 1 and 2");
  Requantization steps(a, gate_of(a),
                       codes::named("dst_type", a.dst_type,
                                    "int8|float8_e4m3fn|float8_e5m2|float4_e2m1fn_x2|float4_e1m2fn_x2"));
  steps.rounding = codes::rounding_of(std::array{"rint", "round", "floor"}[mode], steps.dtype);
  return steps;
}

const Define<NpuDequantSwigluQuant> kDequantSwigluQuant({
    .contract = Requantization::kContract,
    .prepare = [](const auto& a) { return requantization_of(a).outputs(); },
    .facts = [](const auto& a) -> Facts {
      return {{"result_dtype", std::string(requantization_of(a).dtype.name)}};
    },
    .reference = [](const auto& a) { return requantization_of(a).results(); },
});

Gate gate_of(const NpuClippedSwiglu& a) {
  ANYPU_EXPECT(a.limit > 0, "limit must be positive, but is ", a.limit);
  ANYPU_EXPECT_SUPPORTED(!a.interleaved || c10::maybe_wrap_dim(a.dim, a.x.dim()) == a.x.dim() - 1,
                         "interleaved is supported only for the last dimension");
  return {a.interleaved, true, a.limit, a.alpha, a.bias, a.dim};
}

const Define<NpuClippedSwiglu> kClippedSwiglu({
    .contract =
        "x: float[*before, 2*half@dim, *after], group_index: int64[groups] -> x[*before, half, *after]",
    .check = [](const auto& a, Sizes&) { gate_of(a); },
    .reference = [](const auto& a) -> Tensors { return {gated_in_groups(gate_of(a), a.x, a.group_index)}; },
});

std::pair<Gate, quantization::Microscaling> steps_of(const NpuSwigluMxQuant& a) {
  Gate gate = gate_of(a);
  quantization::Microscaling scaling(codes::named("dst_type", a.dst_type, quantization::kMicroscaledDtypes),
                                     a.round_mode, a.scale_alg);
  const int64_t last = a.x.dim() - 1;
  gate.dim = c10::maybe_wrap_dim(a.activate_dim, a.x.dim());
  scaling.axis = c10::maybe_wrap_dim(a.axis, a.x.dim());
  ANYPU_EXPECT(a.swiglu_mode == 0 || gate.dim == last,
               "unless activate_dim is the last, swiglu_mode must be 0");
  ANYPU_EXPECT_SUPPORTED(!a.group_index.defined() || (gate.dim == last && scaling.axis == last),
                         "group_index is supported only where activate_dim and axis are the last");
  return {gate, scaling};
}

const Define<NpuSwigluMxQuant> kSwigluMxQuant({
    .contract = R"(x: float16|bfloat16[+rows, width], group_index: index[groups], swiglu_mode = 0|1|2,
                   scale_alg = 0|1, unsupported('no source says what it does': group_mode, max_dtype_value))",
    .prepare = [](const auto& a) -> Outputs {
      const auto [gate, scaling] = steps_of(a);
      const c10::SymDimVector shape = gate.shape_for(a.x.sym_sizes());
      return {codes::output(shape, scaling.dtype), scaling.scales_of(shape)};
    },
    .reference = [](const auto& a) -> Tensors {
      const auto [gate, scaling] = steps_of(a);
      const auto [values, scales] = scaling(gated_in_groups(gate, a.x, a.group_index));
      return {values, scales};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
