#include "portable/dist/reduction.h"

#include <bit>
#include <limits>

#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>

#include "portable/device/vendors.h"
#include "portable/text.h"

namespace anypu::portable {
namespace {

using dist::ReduceOp;

constexpr int64_t kInt64Min = std::numeric_limits<int64_t>::min();

bool has_float64(c10::Device device) { return vendor_of(device.type()).reduces_float64; }

at::Tensor copy_as(const at::Tensor& x, at::ScalarType dtype) { return x.to(dtype, false, /*copy=*/true); }

at::ScalarType wide_float(const at::Tensor& x) {
  return x.is_floating_point() && x.scalar_type() != at::kDouble ? at::kFloat : at::kDouble;
}

at::Tensor sum_floats(const Channel& channel, const at::Tensor& scratch) {
  if (scratch.scalar_type() == at::kDouble && !has_float64(channel.carrier(scratch.device()))) {
    return channel.gather(scratch).sum(0);
  }
  return channel.reduce(scratch, c10d::ReduceOp::SUM);
}

// Scaling by a power of two first is exact, and keeps the sum from overflowing.
at::Tensor mean_of(const Channel& channel, const at::Tensor& x) {
  const double scale = 1.0 / std::bit_ceil(static_cast<unsigned>(channel.size()));
  const at::Tensor mean = sum_floats(channel, x.to(wide_float(x)).mul(scale)).div_(channel.size() * scale);
  return x.is_floating_point() ? mean.to(x.scalar_type()) : mean;
}

// Back ends treat NaN differently on each rank, so floats travel as integers with the same order,
// with NaN at the winning end.
at::Tensor extreme_of_floats(const Channel& channel, const at::Tensor& x, bool largest) {
  const at::Tensor wide = x.to(wide_float(x));
  const bool is_double = wide.scalar_type() == at::kDouble;
  const int64_t top = is_double ? std::numeric_limits<int64_t>::max() : std::numeric_limits<int32_t>::max();
  const auto flip_negatives = [top](const at::Tensor& bits) {
    return at::where(bits.lt(0), bits.bitwise_xor(top), bits);
  };
  const at::Tensor keys = flip_negatives(wide.view(is_double ? at::kLong : at::kInt));
  keys.masked_fill_(wide.isnan(), largest ? top : -top - 1);
  const at::Tensor winners = channel.reduce(keys, largest ? c10d::ReduceOp::MAX : c10d::ReduceOp::MIN);
  return flip_negatives(winners).view(wide.scalar_type()).to(x.scalar_type());
}

at::Tensor reduce_integers(const Channel& channel, const at::Tensor& x, ReduceOp op) {
  const auto native = op == ReduceOp::kSum   ? c10d::ReduceOp::SUM
                      : op == ReduceOp::kMax ? c10d::ReduceOp::MAX
                                             : c10d::ReduceOp::MIN;
  if (x.scalar_type() == at::kUInt64) {
    // Flipping the top bit turns unsigned order into signed order.
    const int64_t flip = op == ReduceOp::kSum ? 0 : kInt64Min;
    return channel.reduce(x.view(at::kLong).bitwise_xor(flip), native).bitwise_xor(flip).view(at::kUInt64);
  }
  const bool fits_int32 = x.element_size() < 4 || x.scalar_type() == at::kInt;
  const bool counts = x.scalar_type() == at::kBool && op == ReduceOp::kSum;
  return channel.reduce(copy_as(x, fits_int32 ? at::kInt : at::kLong), native)
      .to(counts ? at::kLong : x.scalar_type());
}

at::Tensor reduce_reals(const Channel& channel, const at::Tensor& x, ReduceOp op) {
  if (op == ReduceOp::kMean) return mean_of(channel, x);
  if (!x.is_floating_point()) return reduce_integers(channel, x, op);
  if (op != ReduceOp::kSum) return extreme_of_floats(channel, x, op == ReduceOp::kMax);
  return sum_floats(channel, copy_as(x, wide_float(x))).to(x.scalar_type());
}

}  // namespace

const char* name_of(ReduceOp op) {
  constexpr const char* kNames[] = {"sum", "mean", "max", "min"};
  const auto index = static_cast<size_t>(op);
  return index < std::size(kNames) ? kNames[index] : "something else";
}

ReduceOp parse_reduce_op(std::string_view text) {
  const std::string name = normalized(text);
  for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMean, ReduceOp::kMax, ReduceOp::kMin}) {
    if (name == name_of(op)) return op;
  }
  TORCH_CHECK_VALUE(name == "avg", "dist.all_reduce: op must be sum, mean, max or min, but is ", quote(text));
  return ReduceOp::kMean;
}

at::Tensor reduce_exactly(const Channel& channel, const at::Tensor& x, ReduceOp op) {
  if (x.is_complex()) {
    TORCH_CHECK_TYPE(op == ReduceOp::kSum || op == ReduceOp::kMean,
                     "dist.all_reduce: complex numbers have no ", name_of(op));
    return at::view_as_complex(reduce_exactly(channel, at::view_as_real(x), op));
  }
  const bool needs_float64 =
      x.scalar_type() == at::kDouble || (op == ReduceOp::kMean && !x.is_floating_point());
  const bool on_cpu = channel.carrier(x.device()).is_cpu() || (needs_float64 && !has_float64(x.device()));
  at::Tensor result = reduce_reals(channel, on_cpu ? x.cpu() : x, op);
  // MPS cannot even hold float64.
  if (x.is_mps() && needs_float64) result = result.to(at::kFloat);
  return result.to(x.device());
}

}  // namespace anypu::portable
