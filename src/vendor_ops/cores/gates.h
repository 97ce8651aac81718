#pragma once

#include "vendor_ops/cores/quantization.h"

// SwiGLU and its variants, alone and between quantized products.
namespace anypu::vendor_ops {

// The numbers are those of `act_type`.
enum class FusedActivation : int64_t { kNone, kRelu, kTanhGelu, kErfGelu, kFastGelu, kSilu };

at::Tensor activated(const at::Tensor& x, FusedActivation activation);

// a * sigmoid(alpha * a) * (b + bias), where a and b are the halves of a dimension, or its even and odd
// places.
struct Gate {
  // What the vendor's `swiglu_mode` means: 0 is plain, 1 is clamped and interleaved, and 2 is clamped.
  static Gate of_mode(int64_t mode, bool activates_left, double limit, double alpha, double bias);

  c10::SymDimVector shape_for(c10::SymIntArrayRef shape) const;
  // In float32.
  at::Tensor operator()(const at::Tensor& x) const;
  // That of x, for a gate of halves. A value at the limit gets none.
  at::Tensor gradient(const at::Tensor& x, const at::Tensor& grad) const;

  bool is_interleaved = false;
  // Which half is a. The even places always are.
  bool activates_left = true;
  // If it is positive, a is at most this, and b lies within it on both sides.
  double limit = 0;
  double alpha = 1;
  double bias = 0;
  int64_t dim = -1;
};

// Scales the sums of an integer product, gates them and quantizes them again.
struct Requantization {
  template <typename Arguments>
  Requantization(const Arguments& a, Gate gate, const Dtype& dtype)
      : x(a.x),
        weight_scale(a.weight_scale),
        activation_scale(a.activation_scale),
        bias(a.bias),
        quant_scale(a.quant_scale),
        quant_offset(a.quant_offset),
        group_index(a.group_index),
        is_dynamic(a.quant_mode == 1),
        gate(gate),
        dtype(dtype) {}

  static constexpr const char* kContract = R"(
      x: int32|float16|bfloat16[+rows, 2*half], weight_scale: float32, activation_scale: float32,
      bias: int32|float, quant_scale: float, quant_offset: float, group_index: int64[groups],
      quant_mode = 1|0, swiglu_mode = 0|1|2)";

  Outputs outputs() const;
  std::vector<at::Tensor> results() const;

  at::Tensor x, weight_scale, activation_scale, bias, quant_scale, quant_offset, group_index;
  bool is_dynamic;
  Gate gate;
  const Dtype& dtype;
  codes::Rounding rounding = {};
};

}  // namespace anypu::vendor_ops
