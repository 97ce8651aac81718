#include "vendor_ops/cores/gates.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <c10/core/WrapDimMinimal.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops {

at::Tensor activated(const at::Tensor& x, FusedActivation activation) {
  using enum FusedActivation;
  if (activation == kNone) return x;
  if (activation == kRelu) return x.relu();
  if (activation == kTanhGelu || activation == kErfGelu)
    return at::gelu(x, activation == kTanhGelu ? "tanh" : "none");
  return (x * (activation == kFastGelu ? 1.702 : 1)).sigmoid_().mul_(x);
}

Gate Gate::of_mode(int64_t mode, bool activates_left, double limit, double alpha, double bias) {
  if (mode == 0) return {.activates_left = activates_left};
  return {mode == 1, activates_left, limit, alpha, bias};
}

c10::SymDimVector Gate::shape_for(c10::SymIntArrayRef shape) const {
  c10::SymDimVector halved(shape);
  c10::SymInt& size = halved[c10::maybe_wrap_dim(dim, std::ssize(shape), /*wrap_scalar=*/false)];
  ANYPU_EXPECT(size % 2 == 0, "cannot halve dimension ", dim, " of ", shape);
  size = size / 2;
  return halved;
}

at::Tensor Gate::operator()(const at::Tensor& x) const {
  const at::Tensor wide = as_float(x);
  const int64_t half = x.size(dim) / 2;
  const auto part = [&](bool is_activated) {
    return is_interleaved ? wide.slice(dim, is_activated ? 0 : 1, std::nullopt, 2)
                          : wide.narrow(dim, is_activated == activates_left ? 0 : half, half);
  };
  const at::Tensor a = limit > 0 ? part(true).clamp_max(limit) : part(true);
  const at::Tensor b = limit > 0 ? part(false).clamp(-limit, limit) : part(false);
  return (a * alpha).sigmoid_().mul_(a).mul_(b + bias);
}

at::Tensor Gate::gradient(const at::Tensor& x, const at::Tensor& grad) const {
  const std::vector<at::Tensor> halves = as_float(x).tensor_split(2, dim);
  const double bound = limit > 0 ? limit : INFINITY;
  const at::Tensor a = halves[activates_left ? 0 : 1].clamp_max(bound);
  const at::Tensor b = halves[activates_left ? 1 : 0].clamp(-bound, bound), opening = (a * alpha).sigmoid_();
  const at::Tensor to_a =
      (grad * (b + bias) * opening * (1 + alpha * a * (1 - opening))).masked_fill_(a >= bound, 0);
  const at::Tensor to_b = (grad * a * opening).masked_fill_(b.abs() >= bound, 0);
  return at::cat({activates_left ? to_a : to_b, activates_left ? to_b : to_a}, dim);
}

Outputs Requantization::outputs() const {
  const c10::SymDimVector shape = gate.shape_for(x.sym_sizes());
  const c10::SymIntArrayRef rows = x.sym_sizes().slice(0, x.dim() - 1);
  const c10::SymInt groups = group_index.defined() ? group_index.sym_size(0) : 1, width = x.sym_size(-1);
  const auto expect_for_groups = [&](const char* name, const at::Tensor& table, const c10::SymInt& each,
                                     bool may_be_one) {
    if (!table.defined() || (may_be_one && table.sym_numel() == groups)) return;
    if (table.dim() != 1 || groups != 1) return expect_shape(name, table, {{groups, each}});
    expect_shape(name, table, {{each}});
  };
  ANYPU_EXPECT(x.scalar_type() != at::kInt || weight_scale.defined(), "x of int32 needs a weight_scale");
  ANYPU_EXPECT(!activation_scale.defined() || activation_scale.sym_numel() == c10::multiply_integers(rows),
               "activation_scale must hold one value for each row of x, but has the shape ",
               activation_scale.sym_sizes());
  expect_for_groups("weight_scale", weight_scale, width, false);
  expect_for_groups("bias", bias, width, false);
  expect_for_groups("quant_scale", quant_scale, shape.back(), true);
  expect_for_groups("quant_offset", quant_offset, shape.back(), true);
  return {codes::output(shape, dtype),
          Output::tensor(c10::SymIntArrayRef(shape).slice(0, rows.size()), at::kFloat)};
}

std::vector<at::Tensor> Requantization::results() const {
  at::Tensor values = x.flatten(0, -2);
  int64_t count = values.size(0);
  RowGroups groups = read_groups("group_index", group_index, kSizes, count);
  const auto by_row = [&](const at::Tensor& table, double otherwise) {
    return table.defined() ? for_each_row(table, groups, count) : x.new_full({1}, otherwise, at::kFloat);
  };
  if (x.scalar_type() == at::kInt) {
    const bool adds_first = bias.defined() && bias.scalar_type() == at::kInt;
    values = as_float(adds_first ? values + by_row(bias, 0) : values) * by_row(weight_scale, 1);
    if (activation_scale.defined()) values.mul_(activation_scale.reshape({count, 1}));
    if (!adds_first) values.add_(by_row(bias, 0));
  }
  const at::Tensor whole = gate(values.reshape(x.sizes())), gated = whole.flatten(0, -2);
  // A gate along another dimension than the last halves the rows.
  count = gated.size(0);
  if (!group_index.defined()) groups[0].size = count;
  gated.slice(0, rows_in(groups)).zero_();
  const auto [quantized, scales] =
      is_dynamic
          ? quantization::by_rows(gated * by_row(quant_scale, 1), dtype, 0, rounding)
          : quantization::Quantized{quantization::by_scale(gated, by_row(quant_scale, 1),
                                                           by_row(quant_offset, 0), true, dtype, rounding),
                                    gated.new_zeros({count})};
  const c10::IntArrayRef rows = whole.sizes().slice(0, x.dim() - 1);
  return {quantized.unflatten(0, rows), scales.reshape(rows)};
}

}  // namespace anypu::vendor_ops
