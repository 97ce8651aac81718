#include "vendor_ops/comm/travelling_rows.h"

#include <array>

#include <ATen/TensorOperators.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops {

DispatchScaling::DispatchScaling(int64_t mode, std::optional<int64_t> y_dtype, at::Tensor scales)
    : mode_(static_cast<Mode>(mode)), scales_(std::move(scales)) {
  constexpr std::string_view kFloat8 = "float8_e4m3fn|float8_e5m2";
  constexpr std::array<std::string_view, 6> kDtypesOfMode{
      "", "int8|hifloat8", quantization::kByteDtypes, kFloat8, quantization::kMicroscaledDtypes, kFloat8};
  if (mode_ != kAsGiven)
    dtype_ = &codes::named("y_dtype", y_dtype.value_or(find_dtype("int8")->code), kDtypesOfMode.at(mode));
}

std::pair<Output, Output> DispatchScaling::outputs(const at::Tensor& x, const c10::SymInt& rows,
                                                   int64_t experts) const {
  const c10::SymInt width = x.sym_size(1);
  const bool is_half = x.element_size() == 2;
  Output row_scales = Output::tensor({rows}, at::kFloat);
  if (mode_ == kAsGiven) {
    if (scales_.defined()) {
      ANYPU_EXPECT(!is_half && scales_.dim() > 0 && scales_.sym_size(0) == x.sym_size(0),
                   "with quant_mode=0, scales are those of the rows of an x that is quantized already");
      row_scales = Output::like(scales_);
      row_scales.shape[0] = rows;
    }
    return {Output::tensor({rows, width}, x.scalar_type()), row_scales};
  }
  ANYPU_EXPECT_OR(kType, is_half, "to be quantized, x must be float16 or bfloat16");
  ANYPU_EXPECT(scales_.defined() ? mode_ < kMicroscaled && scales_.scalar_type() == at::kFloat
                                 : mode_ != kByGivenScales,
               "scales must be float32. quant_mode=1 needs them, and MX takes none");
  if (mode_ != kByGivenScales) {
    expect_shape("scales", scales_, {{experts, width}});
  } else if (dtype_->name == "int8") {
    expect_shape("scales", scales_, {{experts, width}, {width}, {1}});
  } else {
    expect_shape("scales", scales_, {{1}});
  }
  if (mode_ == kByBlocks) row_scales = quantization::BlockScaling{*dtype_}.scales_of({rows, width});
  if (mode_ >= kMicroscaled) row_scales = Output::tensor({rows, (width + 63) / 64 * 2}, at::kFloat8_e8m0fnu);
  return {codes::output({rows, width}, *dtype_), row_scales};
}

quantization::Quantized DispatchScaling::operator()(const at::Tensor& x, const at::Tensor& tokens,
                                                    const at::Tensor& experts) const {
  at::Tensor rows = codes::as_plain(x).index_select(0, tokens);
  if (mode_ == kAsGiven)
    return {rows, scales_.defined() ? codes::as_plain(scales_).index_select(0, tokens) : scales_};
  if (scales_.defined())
    rows = as_float(rows) * (scales_.dim() == 2 ? scales_.index_select(0, experts) : scales_);
  if (mode_ == kByGivenScales) return {codes::encode(rows, *dtype_), {}};
  if (mode_ == kByTokens) return quantization::by_rows(rows, *dtype_);
  if (mode_ == kByBlocks) return quantization::BlockScaling{*dtype_}(rows);
  quantization::Microscaling scaling(*dtype_, "rint", mode_ == kMicroscaledUp ? 1 : 0);
  if (mode_ == kMicroscaledUp) scaling.least_peak = 1e-4;
  scaling.spares_zeros = true;
  const auto [values, exponents] = scaling(rows);
  return {values, exponents.flatten(1)};
}

at::Tensor as_sent_back(const at::Tensor& rows, int64_t comm_quant_mode) {
  enum : int64_t { kPlain = 0, kAsInt8 = 2, kAsE5m2 = 3 };
  const at::ScalarType dtype = rows.scalar_type();
  if (comm_quant_mode == kPlain) return rows;
  if (comm_quant_mode == kAsInt8)
    return quantization::BlockScaling{.dtype = *find_dtype("int8"), .columns = 8}
        .round_trip(rows, dtype)
        .to(dtype);
  const quantization::Microscaling scaling(
      *find_dtype(comm_quant_mode == kAsE5m2 ? "float8_e5m2" : "float8_e4m3fn"));
  const auto [values, exponents] = scaling(rows);
  return (as_float(values) * scaling.powers(exponents, rows.size(1))).to(dtype);
}

}  // namespace anypu::vendor_ops
