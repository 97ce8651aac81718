#pragma once

#include "vendor_ops/cores/quantization.h"

// How dispatch and combine quantize the rows that they send.
namespace anypu::vendor_ops {

class DispatchScaling {
 public:
  // `mode` is the vendor's `quant_mode`, and `scales` may be undefined.
  DispatchScaling(int64_t mode, std::optional<int64_t> y_dtype, at::Tensor scales);

  // Those of the values and of their scales, for `rows` tokens. Shared experts count among the experts.
  std::pair<Output, Output> outputs(const at::Tensor& x, const c10::SymInt& rows, int64_t experts) const;
  // The rows for these tokens of x, each of which goes to the expert beside it. The scales may be undefined.
  quantization::Quantized operator()(const at::Tensor& x, const at::Tensor& tokens,
                                     const at::Tensor& experts) const;

 private:
  enum Mode : int64_t { kAsGiven, kByGivenScales, kByTokens, kByBlocks, kMicroscaled, kMicroscaledUp };

  Mode mode_;
  at::Tensor scales_;
  const Dtype* dtype_ = nullptr;
};

// What arrives of the rows that combine sends back with this `comm_quant_mode`.
at::Tensor as_sent_back(const at::Tensor& rows, int64_t comm_quant_mode);

}  // namespace anypu::vendor_ops
