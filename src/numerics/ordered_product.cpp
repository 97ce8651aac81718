#include "numerics/ordered_product.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <stdexcept>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace anypu::numerics {
namespace {

// A tile's 24 vectors stay in registers, a strip of `left` in the first cache, and the panels in the second.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = 4;
constexpr int64_t kVectorFloats = 16;
constexpr int64_t kTileColumns = kTileVectors * kVectorFloats;
constexpr int64_t kStripRows = 8 * kTileRows;
constexpr int64_t kBlockColumns = 8 * kTileColumns;

int64_t pieces_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Each thread gets as many blocks. Columns are cut first, since blocks in one column repeat their packing.
std::pair<int64_t, int64_t> block_grid(const OrderedProduct& product, int64_t threads) {
  const int64_t across = pieces_of(product.columns, kBlockColumns);
  return {std::min(threads / std::gcd(across, threads), pieces_of(product.rows, kStripRows)), across};
}

struct Range {
  // The `index`th of `parts` nearly equal ones, which start at multiples of `step`.
  Range(int64_t count, int64_t step, int64_t parts, int64_t index)
      : begin(pieces_of(count, step) * index / parts * step),
        end(std::min(count, pieces_of(count, step) * (index + 1) / parts * step)) {}

  int64_t begin;
  int64_t end;
};

#ifdef __x86_64__
#define ANYPU_AVX512 __attribute__((target("avx512f,fma")))

struct alignas(64) Packed {
  std::array<float, OrderedProduct::kLongestRun * kBlockColumns> panels;
  std::array<float, OrderedProduct::kLongestRun * kStripRows> strip;
};

__mmask16 first_lanes(int64_t count) { return (1U << std::clamp<int64_t>(count, 0, kVectorFloats)) - 1; }

// Copies `length` rows of `width` values into contiguous ones of kWidth, padded with zeros.
template <int64_t kWidth>
ANYPU_AVX512 void pack(StridedMatrix from, int64_t length, int64_t width, float* to) {
  if (from.column_stride == 1) {
    for (int64_t k = 0; k < length; ++k) {
      for (int64_t j = 0; j < kWidth; j += kVectorFloats) {
        _mm512_store_ps(to + k * kWidth + j,
                        _mm512_maskz_loadu_ps(first_lanes(width - j), from.data + k * from.row_stride + j));
      }
    }
    return;
  }
  if (width < kWidth) std::fill_n(to, length * kWidth, 0.0F);
  int64_t j = 0;
  for (; j + 4 <= width; j += 4) {
    const auto line = [&](int64_t offset) { return from.data + (j + offset) * from.column_stride; };
    int64_t k = 0;
    for (; k + 4 <= length; k += 4) {
      __m128 a = _mm_loadu_ps(line(0) + k), b = _mm_loadu_ps(line(1) + k), c = _mm_loadu_ps(line(2) + k),
             d = _mm_loadu_ps(line(3) + k);
      _MM_TRANSPOSE4_PS(a, b, c, d);
      _mm_store_ps(to + k * kWidth + j, a);
      _mm_store_ps(to + (k + 1) * kWidth + j, b);
      _mm_store_ps(to + (k + 2) * kWidth + j, c);
      _mm_store_ps(to + (k + 3) * kWidth + j, d);
    }
    for (; k < length; ++k)
      _mm_store_ps(to + k * kWidth + j, __m128{line(0)[k], line(1)[k], line(2)[k], line(3)[k]});
  }
  for (; j < width; ++j) {
    for (int64_t k = 0; k < length; ++k) to[k * kWidth + j] = from.data[j * from.column_stride + k];
  }
}

// Sums one run for a tile, and stores that plus `earlier`, which is zero if null.
ANYPU_AVX512 void multiply_tile(StridedMatrix left, const float* panel, int64_t length, StridedMatrix earlier,
                                float* result, int64_t result_stride, int64_t rows, int64_t columns) {
  std::array<const float*, kTileRows> lines{};
  for (int64_t i = 0; i < kTileRows; ++i) lines[i] = left.data + std::min(i, rows - 1) * left.row_stride;
  __m512 sums[kTileRows][kTileVectors] = {};
  for (int64_t k = 0; k < length; ++k) {
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) {
      const __m512 factor = _mm512_set1_ps(lines[i][k * left.column_stride]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kTileVectors; ++v)
        sums[i][v] =
            _mm512_fmadd_ps(factor, _mm512_load_ps(panel + k * kTileColumns + v * kVectorFloats), sums[i][v]);
    }
  }
#pragma GCC unroll 6
  for (int64_t i = 0; i < kTileRows; ++i) {
    if (i >= rows) break;
#pragma GCC unroll 4
    for (int64_t v = 0; v < kTileVectors; ++v) {
      const int64_t j = v * kVectorFloats;
      const __mmask16 lanes = first_lanes(columns - j);
      // Adding zero makes a negative zero positive.
      sums[i][v] += earlier.data != nullptr
                        ? _mm512_maskz_loadu_ps(lanes, earlier.data + i * earlier.row_stride + j)
                        : __m512{};
      _mm512_mask_storeu_ps(result + i * result_stride + j, lanes, sums[i][v]);
    }
  }
}

StridedMatrix from_element(StridedMatrix matrix, int64_t row, int64_t column) {
  matrix.data += row * matrix.row_stride + column * matrix.column_stride;
  return matrix;
}

void multiply_run(const OrderedProduct& product, Range rows, Range columns, int64_t first, Packed& packed) {
  const int64_t length = std::min(product.run, product.depth - first);
  const auto panel = [&](int64_t column) { return packed.panels.data() + (column - columns.begin) * length; };
  for (int64_t j = columns.begin; j < columns.end; j += kTileColumns) {
    pack<kTileColumns>(from_element(product.right, first, j), length, std::min(kTileColumns, columns.end - j),
                       panel(j));
  }
  const StridedMatrix earlier =
      first > 0 ? StridedMatrix{product.result, product.columns, 1} : StridedMatrix{product.bias, 0, 1};
  for (int64_t top = rows.begin; top < rows.end; top += kStripRows) {
    const int64_t height = std::min(kStripRows, rows.end - top);
    StridedMatrix strip = from_element(product.left, top, first);
    if (strip.column_stride != 1) {
      pack<kStripRows>({strip.data, strip.column_stride, 1}, length, height, packed.strip.data());
      strip = {packed.strip.data(), 1, kStripRows};
    }
    for (int64_t j = columns.begin; j < columns.end; j += kTileColumns) {
      for (int64_t i = 0; i < height; i += kTileRows) {
        multiply_tile(from_element(strip, i, 0), panel(j), length,
                      earlier.data != nullptr ? from_element(earlier, top + i, j) : earlier,
                      product.result + (top + i) * product.columns + j, product.columns, height - i,
                      columns.end - j);
      }
    }
  }
}
#else
#define ANYPU_AVX512
#endif

ANYPU_AVX512 float sum_of_run(const OrderedProduct& product, int64_t row, int64_t column, int64_t first) {
  const auto& [left, right] = std::pair(product.left, product.right);
  float sum = 0;
  for (int64_t k = first; k < std::min(product.depth, first + product.run); ++k) {
    sum = std::fma(left.data[row * left.row_stride + k * left.column_stride],
                   right.data[k * right.row_stride + column * right.column_stride], sum);
  }
  return sum;
}
#undef ANYPU_AVX512

}  // namespace

float OrderedProduct::element(int64_t row, int64_t column) const {
  float total = bias != nullptr ? bias[column] : 0;
  for (int64_t first = 0; first < depth; first += run) total += sum_of_run(*this, row, column, first);
  return total;
}

int64_t OrderedProduct::block_count(int threads) const {
  const auto [down, across] = block_grid(*this, threads);
  return down * across;
}

void OrderedProduct::compute([[maybe_unused]] int64_t block, [[maybe_unused]] int threads) const {
#ifdef __x86_64__
  thread_local const auto packed = std::make_unique_for_overwrite<Packed>();
  const auto [down, across] = block_grid(*this, threads);
  for (int64_t first = 0; first < depth; first += run) {
    multiply_run(*this, Range(rows, kTileRows, down, block % down),
                 Range(columns, kTileColumns, across, block / down), first, *packed);
  }
#else
  throw std::logic_error("This processor has no AVX-512.");
#endif
}

}  // namespace anypu::numerics
