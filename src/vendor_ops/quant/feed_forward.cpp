// Two products with an activation between them, for one layer or for each expert's rows.

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/gates.h"
#include "vendor_ops/cores/products.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

struct FeedForward {
  explicit FeedForward(const NpuFfn& a)
      : has_experts(a.weight1.dim() == 3),
        is_quantized(a.x.scalar_type() == at::kChar),
        is_gated(a.activation.ends_with("glu")),
        first(Factor::kRight, "weight1", a.weight1, {}, has_experts),
        second(Factor::kRight, "weight2", a.weight2, {}, a.weight2.dim() == 3),
        list(a.expert_tokens.empty() ? a.expert_tokens_index : a.expert_tokens),
        list_type(a.expert_tokens.empty() ? kTotals : kSizes) {
    first.scale_by("deq_scale1", a.deq_scale1)
        .scale_by("antiquant_scale1", a.antiquant_scale1)
        .shift_by("antiquant_offset1", a.antiquant_offset1);
    second.scale_by("deq_scale2", a.deq_scale2)
        .scale_by("antiquant_scale2", a.antiquant_scale2)
        .shift_by("antiquant_offset2", a.antiquant_offset2);
  }

  bool has_experts, is_quantized, is_gated;
  Factor first, second;
  std::vector<int64_t> list;
  GroupListType list_type;
};

void check_feed_forward_scales(const NpuFfn& a, const FeedForward& layer) {
  const int scales = a.scale.defined() + a.offset.defined() + a.deq_scale1.defined() + a.deq_scale2.defined();
  const int weight_scales = a.antiquant_scale1.defined() + a.antiquant_scale2.defined();
  ANYPU_EXPECT(scales == (layer.is_quantized ? 4 : 0),
               "x of int8 needs scale, offset and both deq_scales, and any other x takes none");
  ANYPU_EXPECT(weight_scales == (!layer.is_quantized && layer.first.is_quantized() ? 2 : 0),
               "weights of int8 beside x of half precision need both antiquant_scales, and others take none");
  const auto of_each = [&](const c10::SymInt& size) {
    return layer.has_experts ? c10::SymDimVector{a.weight1.sym_size(0), size} : c10::SymDimVector{size};
  };
  const c10::SymDimVector one_each{layer.has_experts ? a.weight1.sym_size(0) : 1};
  expect_shape("bias1", a.bias1, {of_each(layer.first.outer())});
  expect_shape("bias2", a.bias2, {of_each(layer.second.outer())});
  expect_shape("scale", a.scale, {one_each, of_each(layer.first.outer())});
  expect_shape("offset", a.offset, {one_each});
  for (const Tensor& bias : {a.bias1, a.bias2}) {
    ANYPU_EXPECT_OR(kType, !bias.defined() || (bias.scalar_type() == at::kInt) == layer.is_quantized,
                    "a bias must be int32 for x of int8, and otherwise a float");
  }
}

Outputs prepare_feed_forward(const NpuFfn& a) {
  const FeedForward layer(a);
  ANYPU_EXPECT(a.x.dim() <= 8 && a.weight1.dim() <= 3,
               "x can have at most 8 dimensions, and a weight 2 or 3");
  ANYPU_EXPECT(layer.first.outer() == layer.second.inner() * (layer.is_gated ? 2 : 1), "weight1 of shape ",
               a.weight1.sym_sizes(), " does not fit weight2 of shape ", a.weight2.sym_sizes(), " for ",
               a.activation);
  ANYPU_EXPECT(a.expert_tokens.empty() || a.expert_tokens_index.empty(),
               "expert_tokens and expert_tokens_index exclude each other");
  ANYPU_EXPECT(layer.has_experts ? a.weight1.sym_size(0) == std::ssize(layer.list) : layer.list.empty(),
               "stacks of weights need a count of tokens for each expert, and matrices take none");
  if (!layer.list.empty()) {
    const int64_t listed = layer.list_type == kSizes ? c10::sum_integers(layer.list) : layer.list.back();
    const c10::SymInt rows = c10::multiply_integers(a.x.sym_sizes().slice(0, a.x.dim() - 1));
    ANYPU_EXPECT(rows == listed, "the experts have ", listed, " tokens, but x has ", rows);
  }
  ANYPU_EXPECT(!layer.is_gated || (!layer.has_experts && a.weight1.scalar_type() == at::kHalf), a.activation,
               " is only for float16 without experts");
  products::check_dtypes(Factor(Factor::kLeft, "x", a.x), layer.first);
  check_feed_forward_scales(a, layer);
  c10::SymDimVector shape(a.x.sym_sizes());
  shape.back() = layer.second.outer();
  return {Output::tensor(shape, layer.is_quantized
                                    ? codes::named("output_dtype", a.output_dtype, "float16|bfloat16").torch
                                    : a.x.scalar_type())};
}

// A card's GELU is the tanh form. Unlike npu_swiglu, these gates activate the second half.
Tensor hidden_values(const Tensor& x, std::string_view name) {
  using enum FusedActivation;
  const FusedActivation activation = name.starts_with("re")   ? kRelu
                                     : name.starts_with("ge") ? kTanhGelu
                                     : name == "fastgelu"     ? kFastGelu
                                                              : kSilu;
  if (!name.ends_with("glu")) return activated(x, activation);
  const Tensors halves = x.tensor_split(2, 1);
  return halves[0] * activated(halves[1], activation);
}

// A card multiplies in half precision, so it rounds each step that restores a quantized weight.
Factor restored_weight(const Factor& weight, at::ScalarType dtype) {
  const Tensor values = weight.panel(0, weight.inner().expect_int()).to(dtype),
               scales = weight.outer_scales();
  return {Factor::kRight, weight.name(), (scales.defined() ? values * scales.to(dtype) : values).t()};
}

// The kernel for int8 quantizes in float16. Unless its result is bfloat16, it also activates in that.
Tensor quantized_hidden_values(const Tensor& sums, const NpuFfn& a, const Tensor& scale,
                               const Tensor& offset) {
  const Tensor given =
      a.output_dtype == static_cast<int64_t>(at::kBFloat16) ? sums : as_float(sums.to(at::kHalf));
  const Tensor scaled = hidden_values(given, a.activation).to(at::kHalf) * scale.to(at::kHalf);
  return codes::encode(as_float(scaled + offset.to(at::kHalf)), *find_dtype("int8"));
}

void feed_forward(const NpuFfn& a, Results out) {
  const FeedForward layer(a);
  const Tensor x = a.x.flatten(0, -2);
  const RowGroups groups = layer.has_experts
                               ? read_groups("expert_tokens", layer.list, layer.list_type, x.size(0))
                               : RowGroups{{0, 0, x.size(0)}};
  for (const RowGroup& group : groups) {
    if (group.size == 0) continue;
    const auto own = [&](const Tensor& table) {
      return table.defined() && layer.has_experts ? table[group.index] : table;
    };
    const auto times = [&](const Tensor& rows, const Factor& weights, const Tensor& bias) {
      Factor weight = layer.has_experts ? weights.matrix_of(group.index) : weights;
      if (weight.is_quantized() && !layer.is_quantized) weight = restored_weight(weight, x.scalar_type());
      return as_float(products::multiply(Factor(Factor::kLeft, "x", rows), weight, own(bias)));
    };
    const Tensor sums = times(x.narrow(0, group.begin, group.size), layer.first, a.bias1);
    const Tensor narrowed = layer.is_quantized ? quantized_hidden_values(sums, a, own(a.scale), own(a.offset))
                                               : hidden_values(sums, a.activation).to(x.scalar_type());
    out[0].flatten(0, -2).narrow(0, group.begin, group.size).copy_(times(narrowed, layer.second, a.bias2));
  }
}

const Define<NpuFfn> kFeedForward({
    .contract = R"(
        x: float16|bfloat16|int8[+rows, width], weight1: x|int8[*experts, width, hidden],
        weight2: weight1[*experts, inner, width], bias1: float|int32, bias2: float|int32, scale: float32,
        offset: float32, deq_scale1: int64|uint64|float32|bfloat16, deq_scale2: deq_scale1, antiquant_scale1: x,
        antiquant_scale2: x, antiquant_offset1: x, antiquant_offset2: x, inner_precise = 0|1|None,
        activation = 'gelu'|'fastgelu'|'relu'|'silu'|'geglu'|'swiglu'|'reglu')",
    .prepare = prepare_feed_forward,
    .compute = feed_forward,
});

}  // namespace
}  // namespace anypu::vendor_ops
