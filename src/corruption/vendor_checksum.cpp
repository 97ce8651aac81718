#include "corruption/vendor_checksum.h"

#include <cmath>

#include <c10/core/GradMode.h>

namespace anypu::corruption {

at::Tensor matmul_checksum(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) {
  const c10::NoGradGuard no_grad;
  const at::Tensor claimed = c.sum(-1, /*keepdim=*/false, at::kFloat);
  const at::Tensor expected = a.to(at::kFloat).matmul(b.sum(-1, /*keepdim=*/true, at::kFloat)).squeeze(-1);
  TORCH_CHECK_VALUE(claimed.sizes() == expected.sizes() && c.size(-1) == b.size(-1),
                    "matmul_checksum: c, of shape ", c.sizes(), ", cannot be the product of ", a.sizes(),
                    " and ", b.sizes());
  if (c.numel() == 0) return c.new_zeros({}, at::kBool);

  const at::Tensor magnitudes = c.abs();
  const at::Tensor largest = magnitudes.amax(-1);
  const at::Tensor mean = magnitudes.mean(-1);
  const auto width = static_cast<double>(b.size(-1));
  const bool peaked = largest.div(mean).min().gt(5).item<bool>();
  const at::Tensor tolerance =
      peaked ? largest.mul(0x1p-8).mul(std::sqrt(width)) : mean.mul(0x1p-8).mul(width);
  at::Tensor suspect = claimed.sub(expected).abs().sub(tolerance.to(at::kFloat), 5).gt(5e-20).any();
  if (!suspect.item<bool>()) return suspect;

  c.copy_(a.matmul(b));
  return c.abs().mean(-1).ne(mean).any();
}

}  // namespace anypu::corruption
