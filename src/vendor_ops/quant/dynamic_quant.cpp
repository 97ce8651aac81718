// Quantizing by scales that follow from the values.

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Dtype& target_of(const NpuDynamicQuant& a) {
  return codes::named("dst_type", a.dst_type, quantization::kDynamicDtypes);
}

Outputs prepare_dynamic_quant(const NpuDynamicQuant& a) {
  const bool by_columns = a.quant_mode == "perchannel";
  const c10::SymInt smoothed = a.input.sym_size(by_columns ? -2 : -1);
  if (a.group_index.defined()) {
    ANYPU_EXPECT(a.quant_mode == "pertoken", "group_index is for quant_mode='pertoken'");
    expect_shape("smooth_scales", a.smooth_scales, {{a.group_index.sym_size(0), smoothed}});
  } else {
    expect_shape("smooth_scales", a.smooth_scales, {{smoothed}});
  }
  c10::SymDimVector scales(a.input.sym_sizes());
  scales.erase(scales.end() - (by_columns ? 2 : 1));
  if (a.quant_mode == "pertensor") scales = {1};
  return {codes::output(a.input.sym_sizes(), target_of(a)), Output::tensor(scales, at::kFloat)};
}

Tensors dynamic_quant(const NpuDynamicQuant& a) {
  const Dtype& dtype = target_of(a);
  const bool by_columns = a.quant_mode == "perchannel";
  Tensor x = as_float(a.input);
  if (a.smooth_scales.defined() && a.group_index.defined()) {
    const int64_t rows = x.flatten(0, -2).size(0);
    const Tensor smoothing =
        for_each_row(a.smooth_scales, read_groups("group_index", a.group_index, kTotals, rows), rows);
    x = (x.flatten(0, -2) * smoothing).reshape(x.sizes());
  } else if (a.smooth_scales.defined()) {
    x = x * (by_columns ? a.smooth_scales.unsqueeze(1) : a.smooth_scales);
  }
  const double top = dtype.name == "hifloat8" ? a.dst_type_max : 0;
  const bool by_tokens = a.quant_mode == "pertoken";
  const Tensor rows = by_tokens ? x : by_columns ? x.mT() : x.flatten().unsqueeze(0);
  const Tensor scales = quantization::scales_of_rows(rows, dtype, top);
  return {quantization::by_own_scales(x, scales.unsqueeze(by_tokens ? -1 : -2), dtype), scales};
}

const Define<NpuDynamicQuant> kDynamicQuant({
    .contract = R"(input: float16|bfloat16[+rows, width], smooth_scales: input, group_index: index[groups],
                   quant_mode = 'pertoken'|'perchannel'|'pertensor')",
    .prepare = prepare_dynamic_quant,
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(target_of(a).name)}}; },
    .reference = dynamic_quant,
});

const Dtype& target_of(const NpuDynamicBlockQuant& a) {
  return codes::named("dst_type", a.dst_type, quantization::kByteDtypes);
}

Outputs prepare_block_quant(const NpuDynamicBlockQuant& a) {
  const int64_t rows = a.row_block_size, columns = a.col_block_size;
  const bool is_hifloat8 = target_of(a).name == "hifloat8";
  ANYPU_EXPECT(a.x.dim() <= 3, "x must have 2 or 3 dimensions, but has ", a.x.dim());
  ANYPU_EXPECT(a.round_mode == (is_hifloat8 ? "round" : "rint"),
               "round_mode must be 'round' for hifloat8, and otherwise 'rint'");
  ANYPU_EXPECT(a.min_scale >= 0, "min_scale cannot be negative");
  ANYPU_EXPECT(is_hifloat8 || a.dst_type_max == 0, "dst_type_max is for hifloat8");
  c10::SymDimVector scales(a.x.sym_sizes());
  scales[scales.size() - 2] = (a.x.sym_size(-2) + (rows - 1)) / rows;
  scales.back() = (a.x.sym_size(-1) + (columns - 1)) / columns;
  return {codes::output(a.x.sym_sizes(), target_of(a)), Output::tensor(scales, at::kFloat)};
}

void block_quant(const NpuDynamicBlockQuant& a, Results out) {
  const int64_t rows = a.row_block_size, columns = a.col_block_size;
  c10::DimVector shape(out[1].sizes());
  shape.insert(shape.end() - 1, rows);
  shape.push_back(columns);
  const Tensor blocks = a.x.new_zeros(shape, at::kFloat);
  const auto within_input = [&](const Tensor& padded) {
    return padded.flatten(-2).flatten(-3, -2).narrow(-2, 0, a.x.size(-2)).narrow(-1, 0, a.x.size(-1));
  };
  within_input(blocks).copy_(a.x);
  const Tensor scales =
      quantization::scales_of_rows(blocks.transpose(-3, -2).flatten(-2), target_of(a), a.dst_type_max);
  if (a.min_scale > 0) scales.clamp_max_(1 / a.min_scale);
  out[0].copy_(
      within_input(quantization::by_own_scales(blocks, scales.unsqueeze(-2).unsqueeze(-1), target_of(a))));
  out[1].copy_(scales);
}

const Define<NpuDynamicBlockQuant> kDynamicBlockQuant({
    .contract =
        "x: float[+rows, columns], row_block_size = 1|64|128|256|512, col_block_size = 128|64|192|256",
    .prepare = prepare_block_quant,
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(target_of(a).name)}}; },
    .compute = block_quant,
});

// int32 is the dtype of the tensor that holds int4.
const Dtype& target_of(const NpuKroneckerQuant& a) {
  const Dtype& dtype = codes::named("dst_dtype", a.dst_dtype, "int32|int4|float4_e2m1fn_x2");
  return dtype.torch == at::kInt ? *find_dtype("int4") : dtype;
}

Outputs prepare_kronecker_quant(const NpuKroneckerQuant& a) {
  const double clip = a.clip_ratio.value_or(1);
  const c10::SymInt tokens = a.x.sym_size(0), rows = a.x.sym_size(1), columns = a.x.sym_size(2);
  ANYPU_EXPECT(clip > 0 && clip <= 1, "clip_ratio must be above 0 and at most 1, but is ", clip);
  ANYPU_EXPECT(tokens <= 262144 && rows <= 256 && columns <= 256,
               "x can be at most [262144, 256, 256], but is ", a.x.sym_sizes());
  ANYPU_EXPECT_SUPPORTED(a.dst_type_max.value_or(0) == 0,
                         "dst_type_max is not supported: anypu has the rules 0 and 1 for scaling");
  const Output values = codes::output(a.x.sym_sizes(), target_of(a));
  if (target_of(a).name == "int4") return {values, Output::tensor({tokens}, at::kFloat)};
  return {codes::output({tokens, rows * columns}, target_of(a)),
          quantization::Microscaling(target_of(a)).scales_of({tokens, rows * columns}, at::kFloat8_e8m0fnu)};
}

const Define<NpuKroneckerQuant> kKroneckerQuant({
    .contract = R"(x: float16|bfloat16[tokens, rows, columns], kronecker_p1: x[rows, rows],
                   kronecker_p2: x[columns, columns])",
    .prepare = prepare_kronecker_quant,
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(target_of(a).name)}}; },
    .compute =
        [](const auto& a, Results out) {
          const Dtype& dtype = target_of(a);
          const Tensor turned =
              as_float(a.kronecker_p1).matmul(as_float(a.x).matmul(as_float(a.kronecker_p2))).flatten(1);
          const auto [values, scales] =
              dtype.name == "int4"
                  ? quantization::by_rows(turned, dtype, codes::largest(dtype) / a.clip_ratio.value_or(1))
                  : quantization::Microscaling(dtype)(turned);
          out[0].flatten(1).copy_(values);
          codes::as_plain(out[1]).copy_(scales);
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
