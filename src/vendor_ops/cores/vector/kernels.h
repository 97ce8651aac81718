#pragma once

#include <ATen/core/Tensor.h>

// One-pass CPU kernels for the operators that every transformer layer calls. Shapes are checked already, and
// results are contiguous. Each returns false, and does nothing, for tensors that it does not take.
namespace anypu::vendor_ops::cpu {

// Whether the kernels below take this tensor as `x`. `rotary` needs only dense rows.
inline bool is_dense(const at::Tensor& x) { return x.is_cpu() && x.is_contiguous() && x.numel() > 0; }

bool rms_norm(const at::Tensor& x, const at::Tensor& gamma, double epsilon, const at::Tensor& y,
              const at::Tensor& rstd);
bool rms_norm_backward(const at::Tensor& dy, const at::Tensor& x, const at::Tensor& gamma,
                       const at::Tensor& rstd, const at::Tensor& dx, const at::Tensor& dgamma);

bool swiglu(const at::Tensor& x, int64_t dim, const at::Tensor& y);
bool swiglu_backward(const at::Tensor& dy, const at::Tensor& x, int64_t dim, const at::Tensor& dx);

// The tables have the dtype of `x`.
bool rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool interleaved,
            const at::Tensor& y);

}  // namespace anypu::vendor_ops::cpu
