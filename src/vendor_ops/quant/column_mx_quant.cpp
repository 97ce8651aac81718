// Microscaling down the columns, which the products of a backward pass need, alone or beside that along rows.

#include "vendor_ops/cores/gates.h"
#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

// Blocks start anew in each group of rows. Group g, which begins at row r, has its scales from r / 64 + g.
struct ColumnScaling {
  template <typename Arguments>
  ColumnScaling(const Arguments& a, const Tensor& group_index)
      : scaling(codes::named("dst_type", a.dst_type, quantization::kMicroscaledDtypes), a.round_mode,
                std::optional<int64_t>(a.scale_alg).value_or(0),
                std::optional<double>(a.dst_type_max).value_or(0)),
        group_index(group_index) {
    scaling.axis = -2;
  }

  Outputs outputs(c10::SymIntArrayRef shape) const {
    Output scales = scaling.scales_of(shape);
    if (group_index.defined()) scales.shape[0] = shape[0] / kRowsOfPair + group_index.sym_size(0);
    return {codes::output(shape, scaling.dtype), scales};
  }

  void write(const Tensor& x, const Tensor& values, const Tensor& scales) const {
    const Tensor bytes = codes::as_plain(values).zero_();
    scales.zero_();
    for (const auto [index, begin, size] : read_groups("group_index", group_index, kTotals, x.size(-2))) {
      if (size == 0) continue;
      const quantization::Quantized part = scaling(x.narrow(-2, begin, size));
      bytes.narrow(-2, begin, size).copy_(codes::as_plain(part.values));
      scales.narrow(-3, begin / kRowsOfPair + index, part.scales.size(-3)).copy_(part.scales);
    }
  }

  quantization::Microscaling along_rows() const {
    quantization::Microscaling other = scaling;
    other.axis = -1;
    return other;
  }

  // These two put the results along the rows first.
  Outputs both_outputs(c10::SymIntArrayRef shape) const {
    const Outputs columns = outputs(shape);
    return {columns[0], along_rows().scales_of(shape), columns[0], columns[1]};
  }

  void write_both(const Tensor& x, Results out) const {
    const auto [values, scales] = along_rows()(x);
    out[0].copy_(values);
    out[1].copy_(scales);
    write(x, out[2], out[3]);
  }

  static constexpr int64_t kRowsOfPair = 64;
  quantization::Microscaling scaling;
  Tensor group_index;
};

const Define<NpuGroupedDynamicMxQuant> kGroupedDynamicMxQuant({
    .contract = "x: float16|bfloat16[rows, columns], group_index: int32[groups], blocksize = 32",
    .prepare = [](const auto& a) { return ColumnScaling(a, a.group_index).outputs(a.x.sym_sizes()); },
    .compute = [](const auto& a, Results out) { ColumnScaling(a, a.group_index).write(a.x, out[0], out[1]); },
});

const Define<NpuDynamicMxQuantWithDualAxis> kDualAxisMxQuant({
    .contract = "input: float16|bfloat16[+rows, columns]",
    .prepare = [](const auto& a) { return ColumnScaling(a, {}).both_outputs(a.input.sym_sizes()); },
    .compute = [](const auto& a, Results out) { ColumnScaling(a, {}).write_both(a.input, out); },
});

const Define<NpuSwigluMxQuantWithDualAxis> kDualAxisSwigluMxQuant({
    .contract = "x: float16|bfloat16[rows, 2*half], group_index: int64[groups], scale_alg = 1|0",
    .prepare =
        [](const auto& a) {
          return ColumnScaling(a, a.group_index).both_outputs(Gate().shape_for(a.x.sym_sizes()));
        },
    .compute =
        [](const auto& a, Results out) {
          ColumnScaling(a, a.group_index).write_both(Gate{.activates_left = a.activate_left}(a.x), out);
        },
});

const Define<PrivateNpuSwigluBackwardMxQuantWithDualAxis> kDualAxisSwigluBackwardMxQuant({
    .contract =
        "x: float16|bfloat16[rows, 64*blocks], y_grad: x[rows, 32*blocks], group_index: int64[groups]",
    .prepare = [](const auto& a) { return ColumnScaling(a, a.group_index).both_outputs(a.x.sym_sizes()); },
    .compute =
        [](const auto& a, Results out) {
          const Gate gate{.activates_left = a.activate_left};
          ColumnScaling(a, a.group_index).write_both(gate.gradient(a.x, a.y_grad), out);
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
