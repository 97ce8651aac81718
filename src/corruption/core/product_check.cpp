#include "corruption/core/product_check.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "base/instruction_set.h"

namespace anypu::corruption {
namespace {

constexpr double kSumRoundoff = 0x1p-24;
// A sum of errors with random signs passes this many times their 2-norm with a chance below 2 exp(-18).
constexpr double kDeviations = 6;
constexpr int64_t kMostStripes = 32;
constexpr int64_t kLeastStripeRows = 64;

// For each line of a matrix: a weighted sum of its elements, and another of their squares.
struct Sums {
  explicit Sums(int64_t count) : plain(count), squares(count) {}
  std::vector<double> plain;
  std::vector<double> squares;
};

struct Sweep {
  Sums rows;
  Sums columns;
};

Sums sign_weights(int64_t count) {
  Sums weights(count);
  weights.plain = random_signs(count);
  std::ranges::fill(weights.squares, 1);
  return weights;
}

struct Stripe {
  const Matrix& matrix;
  int64_t begin;
  int64_t end;
  const Sums& column_weights;
  const Sums& row_weights;
  Sums& row_sums;
  Sums& column_sums;
};

__attribute__((always_inline)) inline void sweep_stripe(const Stripe& stripe) {
  using Four [[gnu::vector_size(32), gnu::aligned(8), gnu::may_alias]] = double;
  const int64_t count = stripe.matrix.columns;
  const double* weights = stripe.column_weights.plain.data();
  const double* square_weights = stripe.column_weights.squares.data();
  double* totals = stripe.column_sums.plain.data();
  double* square_totals = stripe.column_sums.squares.data();
  for (int64_t i = stripe.begin; i < stripe.end; ++i) {
    const float* row = stripe.matrix.data + i * stripe.matrix.row_stride;
    const double weight = stripe.row_weights.plain[i];
    const double square_weight = stripe.row_weights.squares[i];
    Four plain{};
    Four squares{};
    int64_t j = 0;
    for (; j + 4 <= count; j += 4) {
      const Four value{row[j], row[j + 1], row[j + 2], row[j + 3]};
      const Four square = value * value;
      plain += value * *reinterpret_cast<const Four*>(weights + j);
      squares += square * *reinterpret_cast<const Four*>(square_weights + j);
      *reinterpret_cast<Four*>(totals + j) += value * weight;
      *reinterpret_cast<Four*>(square_totals + j) += square * square_weight;
    }
    double sum = plain[0] + plain[1] + plain[2] + plain[3];
    double square_sum = squares[0] + squares[1] + squares[2] + squares[3];
    for (; j < count; ++j) {
      const double value = row[j];
      sum += value * weights[j];
      square_sum += value * value * square_weights[j];
      totals[j] += value * weight;
      square_totals[j] += value * value * square_weight;
    }
    stripe.row_sums.plain[i] = sum;
    stripe.row_sums.squares[i] = square_sum;
  }
}

ANYPU_AVX2 void sweep_stripe_wide(const Stripe& stripe) { sweep_stripe(stripe); }

// Sums along the rows and along the columns, in one pass over the matrix and in float64.
Sweep sweep(const Matrix& matrix, const Sums& column_weights, const Sums& row_weights,
            const ParallelFor& parallel_for) {
  if (matrix.column_stride != 1 && matrix.row_stride == 1) {
    Sweep turned = sweep(matrix.transposed(), row_weights, column_weights, parallel_for);
    return {std::move(turned.columns), std::move(turned.rows)};
  }
  Sweep result{Sums(matrix.rows), Sums(matrix.columns)};
  const int64_t stripes = std::clamp<int64_t>(matrix.rows / kLeastStripeRows, 1, kMostStripes);
  std::vector<Sums> parts(stripes, result.columns);
  parallel_for(stripes, matrix.rows * matrix.columns / stripes, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const Stripe stripe{matrix,
                          matrix.rows * index / stripes,
                          matrix.rows * (index + 1) / stripes,
                          column_weights,
                          row_weights,
                          result.rows,
                          parts[index]};
      instruction_set() == InstructionSet::kPortable ? sweep_stripe(stripe) : sweep_stripe_wide(stripe);
    }
  });
  for (const Sums& part : parts) {
    for (int64_t j = 0; j < matrix.columns; ++j) {
      result.columns.plain[j] += part.plain[j];
      result.columns.squares[j] += part.squares[j];
    }
  }
  return result;
}

// Recomputes the row's first element that is not finite, to see whether it should be.
Verdict judge_unbounded_row(const Matrix& a, const Matrix& b, const Matrix& c, int64_t row,
                            const Arithmetic& arithmetic) {
  int64_t column = 0;
  while (column < c.columns && std::isfinite(c.at(row, column))) ++column;
  if (column == c.columns) return Verdict::kUnchecked;
  double exact = 0;
  double absolute = 0;
  for (int64_t k = 0; k < a.columns; ++k) {
    const double term = static_cast<double>(a.at(row, k)) * b.at(k, column);
    exact += term;
    absolute += std::abs(term);
  }
  const double error =
      (2 * arithmetic.operand_roundoff + static_cast<double>(a.columns) * kSumRoundoff) * absolute;
  const bool fits = absolute + error < std::numeric_limits<float>::max() &&
                    std::abs(exact) + error < arithmetic.largest_result;
  return fits ? Verdict::kSuspect : Verdict::kUnchecked;
}

void judge_rows(const Matrix& a, const Matrix& b, const Matrix& c, const Sums& expected, const Sums& claimed,
                const Arithmetic& arithmetic, Verdict* verdicts) {
  for (int64_t i = 0; i < c.rows; ++i) {
    verdicts[i] = judge_line({claimed.plain[i], claimed.squares[i], expected.plain[i], expected.squares[i]},
                             c.columns, a.columns, arithmetic);
    if (verdicts[i] == Verdict::kUnchecked) verdicts[i] = judge_unbounded_row(a, b, c, i, arithmetic);
  }
}

}  // namespace

std::vector<double> random_signs(int64_t count) {
  std::vector<double> signs(count);
  std::minstd_rand generator(count + 1);  // NOLINT(bugprone-random-generator-seed)
  for (double& sign : signs) sign = (generator() >> 16 & 1) != 0 ? 1 : -1;
  return signs;
}

Verdict judge_line(const LineSums& sums, int64_t length, int64_t depth, const Arithmetic& arithmetic) {
  const double residual = std::abs(sums.claimed - sums.expected);
  if (!std::isfinite(residual)) return Verdict::kUnchecked;
  const auto roundings = static_cast<double>(depth + 2);
  const double root_length = std::sqrt(static_cast<double>(length));
  const double per_result =
      arithmetic.result_roundoff + roundings * kSumRoundoff + 2 * arithmetic.operand_roundoff;
  const double per_term = roundings * kSumRoundoff + 6 * arithmetic.operand_roundoff;
  const double underflow = root_length * (roundings * std::numeric_limits<float>::min() +
                                          arithmetic.result_roundoff * arithmetic.least_normal_result);
  const double error_norm =
      per_result * std::sqrt(sums.claimed_squares) + per_term * std::sqrt(sums.expected_squares) + underflow;
  return residual > std::min(kDeviations, root_length) * error_norm ? Verdict::kSuspect : Verdict::kSound;
}

void check_product(const Matrix& a, const Matrix& b, const Matrix& c, const Arithmetic& arithmetic,
                   const ParallelFor& parallel_for, Verdict* rows, Verdict* columns) {
  const Sums right = sign_weights(c.columns);
  const Sums left = sign_weights(c.rows);
  const Sums b_right = sweep(b, right, Sums(b.rows), parallel_for).rows;
  const Sweep of_a = sweep(a, b_right, left, parallel_for);
  const Sums left_a_b = sweep(b, right, of_a.columns, parallel_for).columns;
  const Sweep of_c = sweep(c, right, left, parallel_for);
  judge_rows(a, b, c, of_a.rows, of_c.rows, arithmetic, rows);
  judge_rows(b.transposed(), a.transposed(), c.transposed(), left_a_b, of_c.columns, arithmetic, columns);
}

}  // namespace anypu::corruption
