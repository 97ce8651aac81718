#pragma once

#include <ATen/core/Tensor.h>

#include "vendor_ops/framework/dtypes.h"
#include "vendor_ops/framework/output.h"

// Values in narrow dtypes. Those of 4 bits lie together along the last dimension, the first in the lowest
// bits.
namespace anypu::vendor_ops::codes {

// What an argument that names a dtype means. PyTorch's quantized dtypes stand for the plain ones, and
// quint4x2 for int4. `allowed` holds names between bars, and its first is the default.
const Dtype& named(const char* argument, std::optional<int64_t> code, std::string_view allowed);

// What a tensor holds: what `code` says, or else its own dtype, where int32 stands for int4.
const Dtype& held_by(const char* argument, const at::Tensor& tensor, std::optional<int64_t> code = {});

// The largest value of an integer or a narrow float.
double largest(const Dtype& dtype);

// A result with values of this shape.
Output output(c10::SymIntArrayRef shape, const Dtype& dtype);

// Puts codes of `bits` bits together in bytes.
at::Tensor pack(const at::Tensor& codes, int bits);
at::Tensor unpack(const at::Tensor& bytes, int bits);

// int4 in tensors of int8 or uint8, two to an element.
const Dtype& int4_in(at::ScalarType byte);

enum class Rounding { kTiesToEven, kTiesAway, kDown, kUp, kTowardZero, kHybrid };

// What a `round_mode` means. It throws for one that a card lacks for this dtype.
Rounding rounding_of(std::string_view round_mode, const Dtype& dtype);

// Rounds and saturates. Only HiFloat8 and floats of 4 bits have a choice of rounding.
at::Tensor encode(const at::Tensor& values, const Dtype& dtype, Rounding rounding = Rounding::kTiesToEven);

// In float32. An int64 is a scale that pack_scale() made. Never write to the result.
at::Tensor decode(const at::Tensor& stored, const Dtype& dtype);

// The int64 form of a scale and an offset, which keeps 19 bits of the one and 9 of the other.
at::Tensor pack_scale(const at::Tensor& scale, const at::Tensor& offset, bool rounds);
at::Tensor offset_in(const at::Tensor& packed);

// For moving values that PyTorch's kernels may not know, such as float8.
at::Tensor as_plain(const at::Tensor& tensor);

}  // namespace anypu::vendor_ops::codes
