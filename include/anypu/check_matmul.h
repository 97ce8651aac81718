#pragma once

#include <optional>

#include <ATen/core/Tensor.h>

namespace anypu {

// What the operands or partial sums of a product may have been cut to. kTf32 also stands for HF32.
enum class MatmulPrecision { kFull, kTf32, kFloat16, kBFloat16 };

struct MatmulCheck {
  // Indices on the CPU: 1-D for a single product, and for a batch as nonzero() gives them.
  at::Tensor rows;
  at::Tensor columns;
  // How many rows and columns hold a NaN or an infinity that the operands explain.
  int64_t unchecked = 0;

  bool ok() const { return rows.numel() == 0 && columns.numel() == 0; }
};

// Finds the rows and columns in which c differs from matmul(a, b) by more than rounding explains, in
// quadratic time. It changes nothing, and waits for the device. The precision defaults to what the
// device's flags allow now.
MatmulCheck check_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c,
                         std::optional<MatmulPrecision> precision = {});

}  // namespace anypu
