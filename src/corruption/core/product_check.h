#pragma once

#include <cstdint>
#include <functional>
#include <vector>

// Checks a matrix product in quadratic time. docs/silent-corruption.md derives the threshold.
namespace anypu::corruption {

// One of its two strides must be 1.
struct Matrix {
  const float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;

  float at(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

// How the product was computed. Sums are taken to be float32.
struct Arithmetic {
  // The unit roundoff of the format that operands or partial sums were cut to, or 0.
  double operand_roundoff;
  double result_roundoff;
  double least_normal_result;
  double largest_result;
};

// A line is unchecked if it holds a NaN or an infinity that the operands explain.
enum class Verdict : uint8_t { kSound, kSuspect, kUnchecked };

// What the lines of a product are weighted with. The same on every call, so that verdicts can be repeated.
std::vector<double> random_signs(int64_t count);

// For one line of c: its weighted sum and its sum of squares, and the same as the operands predict them.
struct LineSums {
  double claimed;
  double claimed_squares;
  double expected;
  double expected_squares;
};

// The line has `length` elements, each a sum of `depth` terms. It is unchecked if its sums are not finite.
Verdict judge_line(const LineSums& sums, int64_t length, int64_t depth, const Arithmetic& arithmetic);

// Calls `work` on ranges that cover [0, count), perhaps on several threads. An index costs `cost` elements.
using ParallelFor =
    std::function<void(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& work)>;

// Gives a verdict on each row and each column of c, the claimed a @ b.
void check_product(const Matrix& a, const Matrix& b, const Matrix& c, const Arithmetic& arithmetic,
                   const ParallelFor& parallel_for, Verdict* rows, Verdict* columns);

}  // namespace anypu::corruption
