#pragma once

#include <ATen/core/Tensor.h>

#include "npu/kernels/generator.h"

// Whether dropout keeps an entry depends only on the draw and on the entry's place. So attention drops in any
// tile what a mask of the same seed and offset says, as on a card.
namespace anypu::vendor_ops::attention {

// A mask has a bit for each entry, the first in the lowest, and is padded to whole blocks of 128.
inline c10::SymInt dropout_bytes(const c10::SymInt& entries) { return (entries + 127) / 128 * 16; }

// On the CPU. The padding is 0.
at::Tensor dropout_bits(npu::RandomDraw numbers, double keep, int64_t entries);

// 1 / keep for the entries that stay and 0 for the others, in float32 on the CPU. The entries are a strided
// view, of three dimensions, of all that the draw decides. If `bits` is defined, that mask on the CPU
// decides.
at::Tensor dropout_factors(npu::RandomDraw numbers, const at::Tensor& bits, double keep, int64_t first,
                           c10::IntArrayRef sizes, c10::IntArrayRef strides);

}  // namespace anypu::vendor_ops::attention
