// Quantizing by scales that follow from the values.

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

// What the symmetric and the asymmetric operator share.
struct DynamicScaling {
  template <typename Arguments>
  explicit DynamicScaling(const Arguments& a)
      : input(a.input),
        smoothing(a.smooth_scales),
        group_index(a.group_index),
        dtype(codes::named("dst_type", a.dst_type, quantization::kDynamicDtypes)),
        by_tokens(a.quant_mode == "pertoken"),
        by_columns(a.quant_mode == "perchannel"),
        top(dtype.name == "hifloat8" && a.dst_type_max > 0 ? a.dst_type_max : codes::largest(dtype)) {}

  static constexpr const char* kContract = R"(
      input: float16|bfloat16[+rows, width], smooth_scales: input, group_index: index[groups],
      quant_mode = 'pertoken'|'perchannel'|'pertensor')";

  Outputs outputs() const {
    const c10::SymInt length = input.sym_size(by_columns ? -2 : -1);
    if (group_index.defined()) {
      ANYPU_EXPECT(by_tokens, "group_index is for quant_mode='pertoken'");
      expect_shape("smooth_scales", smoothing, {{group_index.sym_size(0), length}});
    } else {
      expect_shape("smooth_scales", smoothing, {{length}});
    }
    c10::SymDimVector scales(input.sym_sizes());
    scales.erase(scales.end() - (by_columns ? 2 : 1));
    if (!by_tokens && !by_columns) scales = {1};
    return {codes::output(input.sym_sizes(), dtype), Output::tensor(scales, at::kFloat)};
  }

  Tensor smoothed() const {
    Tensor x = as_float(input);
    if (!smoothing.defined()) return x;
    if (!group_index.defined()) return x * (by_columns ? smoothing.unsqueeze(1) : smoothing);
    const int64_t rows = x.flatten(0, -2).size(0);
    const RowGroups groups = read_groups("group_index", group_index, kTotals, rows);
    return (x.flatten(0, -2) * for_each_row(smoothing, groups, rows)).reshape(x.sizes());
  }

  // The values that share a scale lie along the last dimension.
  Tensor as_rows(const Tensor& x) const {
    return by_tokens ? x : by_columns ? x.mT() : x.flatten().unsqueeze(0);
  }
  Tensor spread(const Tensor& scales) const { return scales.unsqueeze(by_tokens ? -1 : -2); }

  Tensor input, smoothing, group_index;
  const Dtype& dtype;
  bool by_tokens, by_columns;
  double top;
};

const Define<NpuDynamicQuant> kDynamicQuant({
    .contract = DynamicScaling::kContract,
    .prepare = [](const auto& a) { return DynamicScaling(a).outputs(); },
    .facts = [](const auto& a) -> Facts {
      return {{"result_dtype", std::string(DynamicScaling(a).dtype.name)}};
    },
    .reference = [](const auto& a) -> Tensors {
      const DynamicScaling scaling(a);
      const Tensor x = scaling.smoothed();
      const Tensor scales = quantization::scales_of_rows(scaling.as_rows(x), scaling.dtype, scaling.top);
      return {quantization::by_own_scales(x, scaling.spread(scales), scaling.dtype), scales};
    },
});

const Define<NpuDynamicQuantAsymmetric> kDynamicQuantAsymmetric({
    .contract = DynamicScaling::kContract,
    .prepare =
        [](const auto& a) {
          Outputs outputs = DynamicScaling(a).outputs();
          outputs.push_back(outputs[1]);
          return outputs;
        },
    .facts = [](const auto& a) -> Facts {
      return {{"result_dtype", std::string(DynamicScaling(a).dtype.name)}};
    },
    .reference = [](const auto& a) -> Tensors {
      constexpr double kLeastScale = 1e-12;
      const DynamicScaling scaling(a);
      const Tensor x = scaling.smoothed(), given = scaling.as_rows(x);
      const Tensor rows = given.size(-1) == 0 ? given.sum(-1, /*keepdim=*/true) : given, most = rows.amax(-1);
      const double range = 2 * scaling.top + (scaling.dtype.name.starts_with("int") ? 1 : 0);
      const Tensor scales = ((most - rows.amin(-1)) / range).clamp_min_(kLeastScale);
      const Tensor offsets = scaling.top - most / scales;
      return {quantization::by_scale(x, scaling.spread(scales), scaling.spread(offsets), /*divides=*/true,
                                     scaling.dtype),
              scales, offsets};
    },
});

template <typename Arguments>
quantization::BlockScaling block_scaling_of(const Arguments& a,
                                            std::string_view dtypes = quantization::kByteDtypes) {
  const Dtype& dtype = codes::named("dst_type", a.dst_type, dtypes);
  ANYPU_EXPECT(a.x.dim() <= 3, "x must have 2 or 3 dimensions, but has ", a.x.dim());
  ANYPU_EXPECT(a.min_scale >= 0, "min_scale cannot be negative");
  ANYPU_EXPECT(dtype.name == "hifloat8" || a.dst_type_max == 0, "dst_type_max is for hifloat8");
  return {.dtype = dtype,
          .rows = a.row_block_size,
          .columns = a.col_block_size,
          .rounding = codes::rounding_of(a.round_mode, dtype),
          .top = a.dst_type_max,
          .min_scale = a.min_scale};
}

const Define<NpuDynamicBlockQuant> kDynamicBlockQuant({
    .contract =
        "x: float[+rows, columns], row_block_size = 1|64|128|256|512, col_block_size = 128|64|192|256",
    .prepare = [](const auto& a) -> Outputs {
      const quantization::BlockScaling scaling = block_scaling_of(a);
      return {codes::output(a.x.sym_sizes(), scaling.dtype), scaling.scales_of(a.x.sym_sizes())};
    },
    .facts = [](const auto& a) -> Facts {
      return {{"result_dtype", std::string(block_scaling_of(a).dtype.name)}};
    },
    .reference = [](const auto& a) -> Tensors {
      const auto [values, scales] = block_scaling_of(a)(a.x);
      return {values, scales};
    },
});

constexpr std::string_view kByteFloats = "float8_e5m2|float8_e4m3fn|hifloat8";

// Blocks start anew in each group. Group g, which begins at row r, has its scales from r / row_block_size +
// g.
const Define<NpuGroupedDynamicBlockQuant> kGroupedDynamicBlockQuant({
    .contract =
        R"(x: float16|bfloat16[+rows, columns], group_list: int32[groups], row_block_size = 1|128|256|512,
                   col_block_size = 128|64|192|256, group_list_type = 0)",
    .prepare = [](const auto& a) -> Outputs {
      const quantization::BlockScaling scaling = block_scaling_of(a, kByteFloats);
      Output scales = scaling.scales_of(a.x.sym_sizes());
      scales.shape[a.x.dim() - 2] = a.x.sym_size(-2) / scaling.rows + a.group_list.sym_size(0);
      return {codes::output(a.x.sym_sizes(), scaling.dtype), scales};
    },
    .compute =
        [](const auto& a, Results out) {
          const quantization::BlockScaling scaling = block_scaling_of(a);
          for (const Tensor& result : out) codes::as_plain(result).zero_();
          for (const auto [index, begin, size] :
               read_groups("group_list", a.group_list, kTotals, a.x.size(-2))) {
            const auto [values, scales] = scaling(a.x.narrow(-2, begin, size));
            out[0].narrow(-2, begin, size).copy_(values);
            out[1].narrow(-2, begin / scaling.rows + index, scales.size(-2)).copy_(scales);
          }
        },
});

// A list of one group counts as none.
Tensor groups_for_peaks(const NpuQuantMax& a) {
  return a.group_list.defined() && a.group_list.sym_size(0) > 1 ? a.group_list : Tensor();
}

// Quantizes by the scale of an earlier step, and finds the peak for that of a later one.
const Define<NpuQuantMax> kQuantMax({
    .contract = "x: float[rows, *rest], scale: float32, group_list: int64[groups]",
    .prepare = [](const auto& a) -> Outputs {
      const Dtype& dtype = codes::named("dst_dtype", a.dst_dtype, kByteFloats);
      const c10::SymInt groups = groups_for_peaks(a).defined() ? a.group_list.sym_size(0) : 1;
      codes::rounding_of(a.round_mode, dtype);
      expect_shape("scale", a.scale, {{groups}});
      return {codes::output(a.x.sym_sizes(), dtype), Output::tensor({groups}, a.x.scalar_type())};
    },
    .compute =
        [](const auto& a, Results out) {
          const Dtype& dtype = *find_dtype(a.dst_dtype);
          for (const Tensor& result : out) codes::as_plain(result).zero_();
          for (const auto [index, begin, size] :
               read_groups("group_list", groups_for_peaks(a), kTotals, a.x.size(0))) {
            const Tensor x = a.x.narrow(0, begin, size);
            if (x.numel() == 0) continue;
            out[0]
                .narrow(0, begin, size)
                .copy_(quantization::by_scale(x, a.scale[index], {}, /*divides=*/false, dtype,
                                              codes::rounding_of(a.round_mode, dtype)));
            out[1][index].copy_(x.abs().max());
          }
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
