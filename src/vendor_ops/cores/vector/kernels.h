#pragma once

#include <ATen/core/Tensor.h>

// One-pass CPU kernels for the operators that every transformer layer calls. Shapes are checked already, and
// results are contiguous.
namespace anypu::vendor_ops::cpu {

// Whether the kernels below take this tensor as `x`.
inline bool is_dense(const at::Tensor& x) { return x.is_cpu() && x.is_contiguous() && x.numel() > 0; }
// Whether `rotary` takes this tensor.
inline bool has_dense_rows(const at::Tensor& x) { return x.is_cpu() && x.stride(-1) == 1; }

void rms_norm(const at::Tensor& x, const at::Tensor& gamma, double epsilon, const at::Tensor& y,
              const at::Tensor& rstd);
void rms_norm_backward(const at::Tensor& dy, const at::Tensor& x, const at::Tensor& gamma,
                       const at::Tensor& rstd, const at::Tensor& dx, const at::Tensor& dgamma);

void swiglu(const at::Tensor& x, int64_t dim, const at::Tensor& y);
void swiglu_backward(const at::Tensor& dy, const at::Tensor& x, int64_t dim, const at::Tensor& dx);

// The tables have the dtype of `x`.
void rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool interleaved,
            const at::Tensor& y);

}  // namespace anypu::vendor_ops::cpu
