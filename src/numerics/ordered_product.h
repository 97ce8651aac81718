#pragma once

#include <cstdint>

// A float32 matrix product whose order of additions is fixed, so that it can give a BLAS's very bits.
namespace anypu::numerics {

struct StridedMatrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// Each element's terms are cut into runs. A run is summed from zero by fused multiply-adds, and the sums are
// added in turn to the bias, or to zero.
struct OrderedProduct {
  static constexpr int64_t kLongestRun = 512;

  // The definition, for one element. It and `compute` need AVX-512.
  float element(int64_t row, int64_t column) const;
  // The result is cut into blocks, which threads may compute at the same time.
  int64_t block_count(int threads) const;
  void compute(int64_t block, int threads) const;

  // One stride of each is 1.
  StridedMatrix left;
  StridedMatrix right;
  // One value for each column, or null.
  const float* bias;
  // Contiguous.
  float* result;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t run;
};

}  // namespace anypu::numerics
