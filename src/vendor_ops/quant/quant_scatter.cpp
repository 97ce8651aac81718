// Quantizes new entries of a cache, and writes each batch's at its own place.

#include <ATen/ops/arange.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

struct QuantizedUpdate {
  template <typename Arguments>
  explicit QuantizedUpdate(const Arguments& a)
      : indices(a.indices),
        updates(a.updates),
        scales(a.quant_scales),
        zero_points(a.quant_zero_points),
        axis(c10::maybe_wrap_dim(a.axis, a.input.dim())),
        quant_axis(c10::maybe_wrap_dim(a.quant_axis, a.input.dim())),
        dtype(codes::named("dst_type", a.dst_type, quantization::kByteDtypes)),
        rounding(codes::rounding_of(a.round_mode.value_or("rint"), dtype)) {}

  void check(const Tensor& input) const {
    ANYPU_EXPECT_OR(kType, input.scalar_type() == dtype.stored(), "dst_type says that input is a tensor of ",
                    dtype.stored(), ", but it is one of ", input.scalar_type());
    ANYPU_EXPECT(axis > 0 && axis < input.dim() - 1 && quant_axis == input.dim() - 1,
                 "axis can be neither the first nor the last, and quant_axis must be the last");
    ANYPU_EXPECT(updates.dim() == input.dim() && updates.sym_size(0) <= input.sym_size(0) &&
                     updates.sym_size(axis) <= input.sym_size(axis),
                 "updates of shape ", updates.sym_sizes(), " do not fit into ", input.sym_sizes());
    c10::SymDimVector shape(input.sym_sizes());
    for (const int64_t dim : {int64_t{0}, axis}) shape[dim] = updates.sym_size(dim);
    expect_shape("updates", updates, {shape});
    expect_shape("indices", indices, {{shape[0]}, {shape[0], 2}});
    ANYPU_EXPECT(scales.sym_numel() == shape.back() &&
                     (!zero_points.defined() || zero_points.sym_numel() == shape.back()),
                 "quant_scales and quant_zero_points must hold ", shape.back(), " values");
  }

  // Along the first dimension and along the axis, each as [updates, 1 or length].
  std::pair<Tensor, Tensor> places() const {
    const Tensor wide = indices.to(at::kLong);
    const Tensor batches = wide.dim() == 2 ? wide.select(1, 0) : at::arange(wide.size(0), wide.options());
    const Tensor starts = wide.dim() == 2 ? wide.select(1, 1) : wide;
    return {batches.unsqueeze(1), starts.unsqueeze(1) + at::arange(updates.size(axis), wide.options())};
  }

  void write(const Tensor& cache) const {
    const auto [batches, positions] = places();
    expect_within("the list of batches", batches, 0, cache.size(0));
    expect_within("the list of updated places", positions, 0, cache.size(axis));
    const Tensor values = quantization::by_scale(updates, scales.flatten(),
                                                 zero_points.defined() ? zero_points.flatten() : Tensor(),
                                                 /*divides=*/true, dtype, rounding);
    codes::as_plain(cache).movedim(axis, 1).index_put_({batches, positions},
                                                       codes::as_plain(values).movedim(axis, 1));
  }

  Tensor indices, updates, scales, zero_points;
  int64_t axis, quant_axis;
  const Dtype& dtype;
  codes::Rounding rounding;
};

#define ANYPU_QUANT_SCATTER_CONTRACT                                                               \
  "input: any[+whole], indices: index, updates: float16|bfloat16, quant_scales: float32|bfloat16," \
  "quant_zero_points: int32|bfloat16, reduce = 'update'"

const Define<NpuQuantScatter> kQuantScatter({
    .contract = ANYPU_QUANT_SCATTER_CONTRACT "-> like(input)",
    .check = [](const auto& a, Sizes&) { QuantizedUpdate(a).check(a.input); },
    .compute = [](const auto& a, Results out) { QuantizedUpdate(a).write(out[0].copy_(a.input)); },
});

const Define<NpuQuantScatterInPlace> kQuantScatterInPlace({
    .contract = ANYPU_QUANT_SCATTER_CONTRACT,
    .check = [](const auto& a, Sizes&) { QuantizedUpdate(a).check(a.input); },
    .compute = [](const auto& a, Results) { QuantizedUpdate(a).write(a.input); },
    .picks =
        [](const auto& a, const Tensor& whole) {
          const QuantizedUpdate update(a);
          const auto [batches, positions] = update.places();
          return whole.movedim(update.axis, 1)
              .index({batches.clamp(0, whole.size(0) - 1), positions.clamp(0, whole.size(update.axis) - 1)});
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
