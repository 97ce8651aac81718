#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

// A paged cache is a view as [blocks, block_size, a, b], with any strides. A token has a * b elements, and
// its slot is block * block_size + row. Nothing here touches a token that it is not asked for.
namespace anypu::vendor_ops::attention {

// The NZ layout cuts a token's heads into pieces of 32 bytes, and is [blocks, pieces, block_size, piece].
inline int64_t nz_piece(const at::Tensor& cache) { return 32 / cache.element_size(); }

// Whether a cache of four dimensions is in the NZ layout, and not [blocks, block_size, heads, width].
bool is_nz(const at::Tensor& cache, const c10::SymInt& heads, const c10::SymInt& width);

// These need values, so they are for the stream.

// Empty for an undefined tensor.
std::vector<int64_t> indices_in(const at::Tensor& tensor);

// Skips negative slots, with which graphs pad their batches. Throws a Refusal that has `name` for one that is
// too large.
void write_slots(const char* name, const at::Tensor& cache, const at::Tensor& tokens,
                 const at::Tensor& slots);

// The tokens in those of the slots that the cache has.
at::Tensor read_slots(const at::Tensor& cache, const at::Tensor& slots);

// The slots of the first tokens in a row of a table. They are negative where the row ends, or names no block
// of the cache.
at::Tensor slots_in(const at::Tensor& cache, const at::Tensor& blocks, int64_t length);

}  // namespace anypu::vendor_ops::attention
