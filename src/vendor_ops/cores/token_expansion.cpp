#include "vendor_ops/cores/token_expansion.h"

#include <algorithm>
#include <limits>

#include <ATen/TensorOperators.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/cores/routing.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops {
namespace {

constexpr int64_t kMaxExperts = 10240;
enum CountForm : int64_t { kRunningTotals, kCounts, kExpertAndCount };
constexpr int64_t kUnquantized = -1;
constexpr double kLeastTokenPeak = 1e-4;

// What a `quant_mode` means.
struct TokenScaling {
  enum Kind { kCast, kGiven, kByTokens, kMicroscaled, kPairsOfBlocks, kPowersForBlocks };

  const Dtype& dtype() const { return name == "int4" ? codes::int4_in(at::kByte) : *find_dtype(name); }

  int64_t mode;
  Kind kind;
  std::string_view name;
  double least_peak = 0;
};

const TokenScaling& token_scaling(int64_t mode) {
  using enum TokenScaling::Kind;
  static constexpr TokenScaling kModes[] = {{0, kGiven, "int8"},
                                            {1, kByTokens, "int8"},
                                            {2, kMicroscaled, "float8_e5m2"},
                                            {3, kMicroscaled, "float8_e4m3fn"},
                                            {4, kPowersForBlocks, "float8_e5m2"},
                                            {5, kPowersForBlocks, "float8_e4m3fn"},
                                            {6, kCast, "hifloat8"},
                                            {7, kGiven, "hifloat8"},
                                            {8, kByTokens, "hifloat8"},
                                            {9, kMicroscaled, "float4_e2m1fn_x2"},
                                            {11, kPairsOfBlocks, "float8_e5m2"},
                                            {12, kPairsOfBlocks, "float8_e4m3fn"},
                                            {13, kByTokens, "int4"},
                                            {14, kPowersForBlocks, "float8_e5m2", kLeastTokenPeak},
                                            {15, kPowersForBlocks, "float8_e4m3fn", kLeastTokenPeak},
                                            {16, kMicroscaled, "float8_e5m2", kLeastTokenPeak},
                                            {17, kMicroscaled, "float8_e4m3fn", kLeastTokenPeak}};
  const TokenScaling* found = std::ranges::find(kModes, mode, &TokenScaling::mode);
  ANYPU_EXPECT(found != std::end(kModes), "quant_mode must be from -1 to 9 or from 11 to 17, but is ", mode);
  return *found;
}

quantization::Quantized scaled_by_blocks(const at::Tensor& rows, const TokenScaling& scaling) {
  const Dtype& dtype = scaling.dtype();
  if (scaling.kind == TokenScaling::kMicroscaled) {
    quantization::Microscaling microscaling(dtype, "rint", dtype.bits == 8 ? 1 : 0);
    microscaling.least_peak = scaling.least_peak;
    microscaling.truncates_peak = rows.scalar_type() == at::kHalf;
    const auto [values, exponents] = microscaling(rows);
    return {values, dtype.bits == 8 ? exponents.flatten(1) : exponents};
  }
  const bool in_pairs = scaling.kind == TokenScaling::kPairsOfBlocks;
  const auto [values, scales] = quantization::BlockScaling{
      .dtype = dtype, .least_peak = scaling.least_peak, .rounds_up_to_power = !in_pairs}(rows);
  if (!in_pairs) return {values, scales};
  const at::Tensor pairs = scales.new_zeros({scales.size(0), (scales.size(1) + 1) / 2, 2});
  pairs.flatten(1).narrow(1, 0, scales.size(1)).copy_(scales);
  return {values, pairs};
}

}  // namespace

void TokenExpansion::read_range(c10::IntArrayRef range) {
  ANYPU_EXPECT(range.empty() || range.size() == 2, "active_expert_range must be [start, end]");
  const int64_t limit = expert_num > 0 ? expert_num : kMaxExperts;
  start = range.empty() ? 0 : range[0];
  end = range.empty() ? limit : range[1];
  ANYPU_EXPECT(0 <= start && start < end && end <= limit, "active_expert_range [", start, ", ", end,
               ") must lie within the ", limit, " experts");
  counted = expert_num > 0 || !range.empty() ? end - start : 0;
}

std::pair<Output, Output> TokenExpansion::row_outputs() const {
  const c10::SymInt tokens = x.sym_size(0), width = x.sym_size(1);
  const Output one_scale = Output::tensor({1}, at::kFloat);
  const Dtype& held = codes::held_by("x", x, quant_mode == kUnquantized ? x_dtype : std::nullopt);
  ANYPU_EXPECT(!offset.defined() || quant_mode == 0, "offset is for quant_mode=0");
  if (quant_mode == kUnquantized) {
    const Output same = Output::tensor({1, width}, x.scalar_type());
    if (!scale.defined() || held.bits > 8 || !held.name.starts_with("float")) {
      expect_shape("scale", scale, {{tokens}});
      return {same, one_scale};
    }
    const Output pairs = quantization::Microscaling(held).scales_of({1, width * held.per_element()});
    expect_shape("scale", scale, {{tokens, pairs.shape[1], 2}});
    ANYPU_EXPECT_OR(kType, scale.element_size() == 1, "the scale of ", held.name, " must hold exponents");
    return {same, pairs};
  }

  const TokenScaling& scaling = token_scaling(quant_mode);
  const Output values = codes::output({1, width}, scaling.dtype());
  ANYPU_EXPECT_OR(kType, held.bits > 8, "to be quantized, x must be float16, bfloat16 or float32");
  ANYPU_EXPECT(quant_mode <= 1 || !capacity, "quant_mode=", quant_mode, " takes no padding");
  ANYPU_EXPECT(quant_mode != 1 || x_dtype != find_dtype("int4")->code, "int4 needs quant_mode=13");
  if (scaling.kind == TokenScaling::kGiven) {
    ANYPU_EXPECT(scale.defined() && offset.defined() == (quant_mode == 0), "quant_mode=", quant_mode,
                 " needs scale", quant_mode == 0 ? " and offset" : "");
    expect_shape("scale", scale, {{1}});
    expect_shape("offset", offset, {{1}});
  } else if (scaling.name.starts_with("int")) {
    // Without tokens no kernel runs that could object.
    if (tokens != 0 || capacity)
      expect_shape("scale", scale, {{quant_mode == 1 ? end - start : 1, width}, {1, width}});
  } else {
    ANYPU_EXPECT(!scale.defined(), "quant_mode=", quant_mode, " takes no scale");
  }

  const c10::SymInt blocks = (width + 127) / 128;
  if (scaling.kind == TokenScaling::kPowersForBlocks)
    return {values, Output::tensor({1, blocks}, at::kFloat)};
  if (scaling.kind == TokenScaling::kPairsOfBlocks)
    return {values, Output::tensor({1, (blocks + 1) / 2, 2}, at::kFloat)};
  if (scaling.kind != TokenScaling::kMicroscaled) return {values, one_scale};
  const Output pairs = quantization::Microscaling(scaling.dtype()).scales_of({1, width});
  return {values,
          scaling.dtype().bits == 4 ? pairs : Output::tensor({1, pairs.shape[1] * 2}, at::kFloat8_e8m0fnu)};
}

Outputs TokenExpansion::outputs() const {
  const bool pairs = count_form == kExpertAndCount;
  ANYPU_EXPECT(expert_num > 0 || !(capacity || pairs || (must_count && counted == 0)),
               "expert_num is required to count or pad the experts");
  ANYPU_EXPECT(!capacity || (*capacity > 0 && !lists_choices),
               "drop_pad_mode=1 needs a positive expert_capacity and row_idx_type=0");

  const c10::SymInt choices = expert_idx.sym_numel();
  auto [values, scales] = row_outputs();
  values.shape[0] = scales.shape[0] = capacity         ? expert_num * *capacity
                                      : active_num > 0 ? choices.min(active_num)
                                                       : choices;
  if (capacity) values.shape = {expert_num, *capacity, values.shape[1]};
  return {values, Output::tensor({choices}, at::kInt),
          pairs ? Output::tensor({expert_num, 2}, at::kLong) : Output::tensor({counted}, at::kLong), scales};
}

void TokenExpansion::write_counts(const at::Tensor& counts, const at::Tensor& result) const {
  if (count_form != kExpertAndCount) {
    result.copy_((count_form == kCounts ? counts : counts.cumsum(0)).narrow(0, 0, counted));
    return;
  }
  const at::Tensor used = counts.nonzero().squeeze(1);
  const at::Tensor listed = result.zero_().narrow(0, 0, used.size(0));
  listed.select(1, 0).copy_(used + start);
  listed.select(1, 1).copy_(counts.take(used));
}

std::pair<at::Tensor, at::Tensor> TokenExpansion::rows_for(const at::Tensor& choices) const {
  const auto of_tokens = [&](const at::Tensor& table) {
    return routing::tokens_of(table, choices, expert_idx.size(1));
  };
  const at::Tensor rows = of_tokens(codes::as_plain(x));
  if (quant_mode == kUnquantized) {
    if (!scale.defined()) return {rows, {}};
    return {rows, of_tokens(scale.dim() == 1 ? as_float(scale) : codes::as_plain(scale))};
  }
  const TokenScaling& scaling = token_scaling(quant_mode);
  const Dtype& dtype = scaling.dtype();
  if (scaling.kind == TokenScaling::kCast) return {codes::encode(rows, dtype), {}};
  if (scaling.kind == TokenScaling::kGiven)
    return {quantization::by_scale(rows, scale, offset, false, dtype), {}};
  at::Tensor smoothing = scale;
  if (scale.defined() && scale.size(0) > 1)
    smoothing = scale.index_select(0, expert_idx.take(choices).to(at::kLong) - start);
  const auto [values, scales] =
      scaling.kind == TokenScaling::kByTokens
          ? quantization::by_rows(scale.defined() ? as_float(rows) * smoothing : rows, dtype)
          : scaled_by_blocks(rows, scaling);
  return {values, scales};
}

std::pair<at::Tensor, at::Tensor> TokenExpansion::write_indices(at::TensorList results) const {
  const auto [choices, rows, counts] = routing::assign_rows(expert_idx, start, end, capacity);
  write_counts(counts, results[2]);
  if (lists_choices) {
    // The inactive choices follow, and those below the range come last.
    const int64_t last = std::numeric_limits<int32_t>::max();
    results[1].copy_(routing::sort_by_expert(expert_idx.masked_fill(expert_idx < start, last)));
  } else {
    results[1].fill_(-1).index_copy_(0, choices, rows.to(at::kInt));
  }
  return {choices, rows};
}

void TokenExpansion::compute(at::TensorList results) const {
  const auto [choices, rows] = write_indices(results);
  if (x.size(0) == 0 && !capacity) return;
  const int64_t written = std::min(rows.size(0), results[3].size(0));
  const at::Tensor places = rows.narrow(0, 0, written);
  const auto [values, scales] = rows_for(choices.narrow(0, 0, written));
  codes::as_plain(results[0]).zero_().flatten(0, -2).index_copy_(0, places, codes::as_plain(values));
  const at::Tensor all_scales = codes::as_plain(results[3]).zero_();
  if (scales.defined()) all_scales.index_copy_(0, places, scales);
}

}  // namespace anypu::vendor_ops
