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

// The rows are all dimensions but the last. Those past the groups become zeros.
Tensor gated_in_groups(const Gate& gate, const Tensor& x, const Tensor& group_index, int64_t type = kSizes) {
  const Tensor gated = gate(x).contiguous();
  if (!group_index.defined()) return gated;
  const Tensor rows = gated.unsqueeze(0).flatten(0, -2);
  rows.slice(0, rows_in(read_groups("group_index", group_index, type, rows.size(0)))).zero_();
  return gated;
}

codes::Rounding rounding_by_number(int64_t mode, const Dtype& dtype) {
  constexpr std::array kNames{"rint", "round", "floor", "ceil", "trunc"};
  ANYPU_EXPECT(mode >= 0 && mode < std::ssize(kNames), "round_mode must be from 0 to 4, but is ", mode);
  if (dtype.bits == 4 && mode >= 3) return mode == 3 ? codes::Rounding::kUp : codes::Rounding::kTowardZero;
  return codes::rounding_of(kNames[mode], dtype);
}

Requantization requantization_of(const NpuDequantSwigluQuant& a) {
  Requantization steps(
      a, gate_of(a),
      codes::named("dst_type", a.dst_type,
                   "int8|float8_e4m3fn|float8_e5m2|hifloat8|float4_e2m1fn_x2|float4_e1m2fn_x2"));
  steps.rounding = rounding_by_number(a.round_mode.value_or(0), steps.dtype);
  steps.gate.dim = c10::maybe_wrap_dim(a.activate_dim.value_or(-1), a.x.dim());
  if (steps.gate.dim == a.x.dim() - 1) return steps;
  ANYPU_EXPECT(!a.group_index.defined(), "unless activate_dim is the last, it takes no group_index");
  ANYPU_EXPECT_SUPPORTED(
      a.quant_mode == 1 && a.swiglu_mode == 0,
      "unless activate_dim is the last, only quant_mode=1 and swiglu_mode=0 are supported: the "
      "kernel reads neither");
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

// The kernel joins the dimensions from `dim` on, so its even and odd places are those of them all.
const Define<NpuClippedSwiglu> kClippedSwiglu({
    .contract =
        "x: float[*before, 2*half@dim, *after], group_index: int64[groups] -> x[*before, half, *after]",
    .check = [](const auto& a,
                Sizes&) { ANYPU_EXPECT(a.limit > 0, "limit must be positive, but is ", a.limit); },
    .compute =
        [](const auto& a, Results out) {
          const Gate gate{a.interleaved, true, a.limit, a.alpha, a.bias};
          out[0].flatten(a.dim).copy_(gated_in_groups(gate, a.x.flatten(a.dim), a.group_index));
        },
});

struct MicroscaledGate {
  explicit MicroscaledGate(const NpuSwigluMxQuant& a)
      : gate(gate_of(a)),
        scaling(codes::named("dst_type", a.dst_type, quantization::kMicroscaledDtypes), a.round_mode,
                a.scale_alg),
        list_type(a.group_mode == 0 ? kSizes : kTotals) {
    const int64_t last = a.x.dim() - 1;
    gate.dim = c10::maybe_wrap_dim(a.activate_dim, a.x.dim());
    scaling.axis = c10::maybe_wrap_dim(a.axis, a.x.dim());
    scales_groups_apart = a.group_index.defined() && scaling.axis != last;
    ANYPU_EXPECT(a.swiglu_mode == 0 || gate.dim == last,
                 "unless activate_dim is the last, swiglu_mode must be 0");
    ANYPU_EXPECT(!a.group_index.defined() || last == 1 || (gate.dim == last && scaling.axis == last),
                 "with group_index, x must be a matrix unless activate_dim and axis are the last");
    // It only matters for a scale_alg that the kernel lacks.
    ANYPU_EXPECT(a.max_dtype_value >= 0, "max_dtype_value cannot be negative");
  }

  Gate gate;
  quantization::Microscaling scaling;
  GroupListType list_type;
  // Blocks down the columns start anew in each group. Each group's scales follow those of the one before.
  bool scales_groups_apart = false;
};

void microscale_gate(const NpuSwigluMxQuant& a, Results out) {
  const auto [gate, scaling, list_type, scales_groups_apart] = MicroscaledGate(a);
  const Tensor gated = gated_in_groups(gate, a.x, a.group_index, list_type);
  for (const Tensor& result : out) codes::as_plain(result).zero_();
  const int64_t rows = gated.size(0);
  int64_t pairs = 0;
  for (const RowGroup& group :
       read_groups("group_index", scales_groups_apart ? a.group_index : Tensor(), list_type, rows)) {
    if (group.size == 0) continue;
    const auto [values, scales] = scaling(gated.narrow(0, group.begin, group.size));
    out[0].narrow(0, group.begin, group.size).copy_(values);
    out[1].narrow(0, pairs, scales.size(0)).copy_(scales);
    pairs += scales.size(0);
  }
}

const Define<NpuSwigluMxQuant> kSwigluMxQuant({
    .contract = R"(x: float16|bfloat16[+rows, width], group_index: index[groups], swiglu_mode = 0|1|2,
                   scale_alg = 0|1, group_mode = 0|1)",
    .prepare = [](const auto& a) -> Outputs {
      const MicroscaledGate steps(a);
      const c10::SymDimVector shape = steps.gate.shape_for(a.x.sym_sizes());
      Output scales = steps.scaling.scales_of(shape);
      if (steps.scales_groups_apart)
        scales.shape[0] = shape[0] / (2 * steps.scaling.block) + a.group_index.sym_size(0);
      return {codes::output(shape, steps.scaling.dtype), scales};
    },
    .compute = microscale_gate,
});

}  // namespace
}  // namespace anypu::vendor_ops
