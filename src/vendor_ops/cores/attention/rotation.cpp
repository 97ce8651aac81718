#include "vendor_ops/cores/attention/rotation.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "vendor_ops/framework/dtypes.h"

namespace anypu::vendor_ops::attention {

at::Tensor swap_pairs(const at::Tensor& x, bool interleaved, bool negate_both) {
  const c10::SymInt half = x.sym_size(-1) / 2;
  const at::Tensor pairs =
      interleaved ? x.unflatten_symint(-1, {half, 2}) : x.unflatten_symint(-1, {2, half});
  const int64_t axis = interleaved ? -1 : -2;
  const at::Tensor first = pairs.narrow(axis, 0, 1);
  return at::cat({-pairs.narrow(axis, 1, 1), negate_both ? -first : first}, axis).flatten(-2);
}

at::Tensor rotated(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool interleaved) {
  const at::Tensor wide = as_float(x);
  return wide * cos + swap_pairs(wide, interleaved) * sin;
}

at::Tensor rotated_apart(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  return rotated(x.unflatten(-1, {x.size(-1) / 2, 2}).transpose(-1, -2).flatten(-2), cos, sin,
                 /*interleaved=*/false);
}

}  // namespace anypu::vendor_ops::attention
