#include "vendor_ops/moe/inner_groups.h"

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops {

c10::SymDimVector InnerGroups::shape(const c10::SymInt& groups) const {
  const Factor left(Factor::kLeft, "the left factor", x, x_code),
      right(Factor::kRight, "the right factor", weight, weight_code);
  for (const Factor& factor : {left, right})
    codes::named(factor.name(), factor.dtype().code, "float8_e4m3fn|float8_e5m2|hifloat8");
  ANYPU_EXPECT(products::shape_of(left, right).size() == 2 && weight_scale.defined(),
               "the factors must be matrices with scales");
  const bool has_exponents = weight_scale.element_size() == 1;
  const auto is_float = [](const at::Tensor& scale) {
    return !scale.defined() || scale.scalar_type() == at::kFloat;
  };
  ANYPU_EXPECT_OR(kType,
                  has_exponents ? x_scale.defined() && x_scale.element_size() == 1
                                : is_float(x_scale) && is_float(weight_scale),
                  "the scales must both hold exponents, or be float32");
  const c10::SymInt pairs = left.inner() / 64 + groups;
  if (has_exponents) {
    expect_shape("the left factor's scale", x_scale, {{left.outer(), pairs, 2}});
    expect_shape("the right factor's scale", weight_scale, {{pairs, right.outer(), 2}});
  } else {
    expect_shape("the left factor's scale", x_scale, {{groups}, {groups, 1}, {groups, left.outer()}});
    expect_shape("the right factor's scale", weight_scale, {{groups}, {groups, 1}, {groups, right.outer()}});
  }
  return {groups, left.outer(), right.outer()};
}

at::Tensor InnerGroups::product(const RowGroup& group) const {
  const auto scales_in = [&](const at::Tensor& all, int64_t dim) {
    if (!all.defined()) return all;
    if (all.element_size() > 1) return all[group.index];
    return codes::as_plain(all).narrow(dim, group.begin / 64 + group.index, (group.size + 63) / 64);
  };
  return products::multiply(
      Factor(Factor::kLeft, "x", x.narrow(1, group.begin, group.size), x_code)
          .scale_by("its scale", scales_in(x_scale, 1)),
      Factor(Factor::kRight, "weight", weight.narrow(0, group.begin, group.size), weight_code)
          .scale_by("its scale", scales_in(weight_scale, 0)),
      {});
}

}  // namespace anypu::vendor_ops
