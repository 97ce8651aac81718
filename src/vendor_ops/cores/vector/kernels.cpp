#include "vendor_ops/cores/vector/kernels.h"

#include <cmath>

#include "npu/kernels/parallel.h"
#include "vendor_ops/cores/vector/lanes.h"

namespace anypu::vendor_ops::cpu {
namespace {

using at::ScalarType;
using at::Tensor;

// The gradient of gamma is summed over this many rows at a time, so the thread count cannot change it.
constexpr int64_t kRowsPerPartialSum = 64;

// Contiguous rows that the pointers' tensors have in common.
struct Rows {
  ScalarType dtype;
  int64_t width;
  int64_t begin;
  int64_t end;
};

void rms_norm_rows(Rows rows, void* xs, const float* gamma, float epsilon, void* ys, float* rstd) {
  with_rows_of(rows.dtype, [=](auto row) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const auto x = row(xs, r * rows.width);
      const auto y = row(ys, r * rows.width);
      const float squares = sum_of(rows.width, [=](int64_t i) { return x[i] * x[i]; });
      const float scale = rstd[r] = 1 / std::sqrt(squares / rows.width + epsilon);
      for_lanes(rows.width, [=](int64_t i, int) { y.set(i, x[i] * scale * gamma[i]); });
    }
  });
}

void rms_norm_backward_rows(Rows rows, void* dys, void* xs, const float* gamma, const float* rstd, void* dxs,
                            float* dgamma) {
  with_rows_of(rows.dtype, [=](auto row) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const auto dy = row(dys, r * rows.width);
      const auto x = row(xs, r * rows.width);
      const auto dx = row(dxs, r * rows.width);
      const float scale = rstd[r];
      const float mean =
          sum_of(rows.width, [=](int64_t i) { return dy[i] * gamma[i] * x[i]; }) * scale / rows.width;
      for_lanes(rows.width, [=](int64_t i, int) {
        const float grad = dy[i];
        const float normed = x[i] * scale;
        dx.set(i, (grad * gamma[i] - normed * mean) * scale);
        dgamma[i] += grad * normed;
      });
    }
  });
}

// A row of `xs` is twice as wide: the gate, then the value.
void swiglu_rows(Rows rows, void* xs, void* ys) {
  with_rows_of(rows.dtype, [=](auto row) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const auto gate = row(xs, 2 * r * rows.width);
      const auto value = row(xs, (2 * r + 1) * rows.width);
      const auto y = row(ys, r * rows.width);
      for_lanes(rows.width, [=](int64_t i, int) { y.set(i, gate[i] * sigmoid(gate[i]) * value[i]); });
    }
  });
}

void swiglu_backward_rows(Rows rows, void* dys, void* xs, void* dxs) {
  with_rows_of(rows.dtype, [=](auto row) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const auto dy = row(dys, r * rows.width);
      const auto x = row(xs, 2 * r * rows.width);
      const auto dx = row(dxs, 2 * r * rows.width);
      for_lanes(rows.width, [=](int64_t i, int) {
        const float gate = x[i];
        const float value = x[rows.width + i];
        const float opening = sigmoid(gate);
        const float grad = dy[i] * opening;
        dx.set(i, grad * value * (1 + gate * (1 - opening)));
        dx.set(rows.width + i, grad * gate);
      });
    }
  });
}

void rotary_row(ScalarType dtype, int64_t pairs, bool interleaved, char* const* data) {
  with_rows_of(dtype, [=](auto row) {
    const auto turn = [y = row(data[0], 0), x = row(data[1], 0), cos = row(data[2], 0),
                       sin = row(data[3], 0)](int64_t i, int64_t j) {
      const float first = x[i] * cos[i] - x[j] * sin[i];
      const float second = x[j] * cos[j] + x[i] * sin[j];
      y.set(i, first);
      y.set(j, second);
    };
    if (interleaved) {
      for_lanes(pairs, [=](int64_t i, int) { turn(2 * i, 2 * i + 1); });
    } else {
      for_lanes(pairs, [=](int64_t i, int) { turn(i, pairs + i); });
    }
  });
}

Tensor dense(const Tensor& tensor, ScalarType dtype) { return tensor.to(dtype).contiguous(); }

int64_t half_row_of(const Tensor& x, int64_t dim) {
  return c10::multiply_integers(x.sizes().slice(c10::maybe_wrap_dim(dim, x.dim()))) / 2;
}

}  // namespace

bool rms_norm(const Tensor& x, const Tensor& gamma, double epsilon, const Tensor& y, const Tensor& rstd) {
  if (!is_dense(x)) return false;
  const Tensor weights = dense(gamma, at::kFloat);
  const int64_t width = gamma.numel();
  npu::parallel_ranges(x.numel() / width, width, [&](int64_t begin, int64_t end) {
    rms_norm_rows({x.scalar_type(), width, begin, end}, x.data_ptr(), weights.data_ptr<float>(), epsilon,
                  y.data_ptr(), rstd.data_ptr<float>());
  });
  return true;
}

bool rms_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& gamma, const Tensor& rstd,
                       const Tensor& dx, const Tensor& dgamma) {
  if (!is_dense(x)) return false;
  const Tensor grads = dense(dy, x.scalar_type());
  const Tensor weights = dense(gamma, at::kFloat);
  const Tensor scales = dense(rstd, at::kFloat);
  const int64_t width = gamma.numel();
  const int64_t rows = x.numel() / width;
  const Tensor sums = weights.new_zeros({(rows + kRowsPerPartialSum - 1) / kRowsPerPartialSum, width});
  npu::parallel_ranges(sums.size(0), kRowsPerPartialSum * width, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t first = part * kRowsPerPartialSum;
      rms_norm_backward_rows({x.scalar_type(), width, first, std::min(rows, first + kRowsPerPartialSum)},
                             grads.data_ptr(), x.data_ptr(), weights.data_ptr<float>(),
                             scales.data_ptr<float>(), dx.data_ptr(), sums.data_ptr<float>() + part * width);
    }
  });
  dgamma.view(-1).copy_(sums.sum(0));
  return true;
}

bool swiglu(const Tensor& x, int64_t dim, const Tensor& y) {
  if (!is_dense(x)) return false;
  const int64_t width = half_row_of(x, dim);
  npu::parallel_ranges(y.numel() / width, width, [&](int64_t begin, int64_t end) {
    swiglu_rows({x.scalar_type(), width, begin, end}, x.data_ptr(), y.data_ptr());
  });
  return true;
}

bool swiglu_backward(const Tensor& dy, const Tensor& x, int64_t dim, const Tensor& dx) {
  if (!is_dense(x)) return false;
  const Tensor grads = dense(dy, x.scalar_type());
  const int64_t width = half_row_of(x, dim);
  npu::parallel_ranges(dy.numel() / width, width, [&](int64_t begin, int64_t end) {
    swiglu_backward_rows({x.scalar_type(), width, begin, end}, grads.data_ptr(), x.data_ptr(), dx.data_ptr());
  });
  return true;
}

bool rotary(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, const Tensor& y) {
  if (!x.is_cpu() || x.stride(-1) != 1 || cos.stride(-1) != 1 || sin.stride(-1) != 1) return false;
  const ScalarType dtype = x.scalar_type();
  const int64_t pairs = x.size(-1) / 2;
  npu::parallel_rows({y, x, cos, sin},
                     [=](char* const* data) { rotary_row(dtype, pairs, interleaved, data); });
  return true;
}

}  // namespace anypu::vendor_ops::cpu
