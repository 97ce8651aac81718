#pragma once

#include <span>
#include <vector>

#include <c10/util/ArrayRef.h>

// Which queries attend to which keys.
namespace anypu::vendor_ops::attention {

// Further than any sequence reaches, and safe to add to.
inline constexpr int64_t kUnbounded = int64_t{1} << 40;

// Query i sees key j if j - i is in [lowest, highest] or j < prefix, unless a mask hides it.
struct Sequence {
  // Its place in the tensors, which is 0 for packed tokens, and its row in a mask or a table of blocks.
  int64_t batch, index;
  int64_t first_query, queries;
  int64_t first_key, keys;
  int64_t lowest = -kUnbounded, highest = kUnbounded, prefix = 0;
};
using Sequences = std::vector<Sequence>;

// One for each entry of a batch.
Sequences whole_sequences(int64_t batch, int64_t queries, int64_t keys);

// Turns running totals into lengths. Throws a Refusal that names them, unless they rise and stay within
// `limit`.
std::vector<int64_t> lengths_from_totals(const char* name, c10::IntArrayRef totals, int64_t limit);

// Sequences that follow one another in the tensors.
Sequences packed_sequences(c10::IntArrayRef queries, c10::IntArrayRef keys);

// The vendor's numbers for the patterns of a mask.
enum SparseMode : int64_t {
  kMaskAndBand,
  kMask,
  kTopLeftCausal,
  kBottomRightCausal,
  kBand,
  kPrefix,
  kCompressedPrefix,
  kBandInLastSequence,
  kBandInFirstSequence
};

// A compressed mask only stands for its mode, and its values are not read.
inline constexpr int64_t kCompressedSize = 2048;
inline bool is_compressed(int64_t mode) { return mode != kMaskAndBand && mode != kMask && mode != kPrefix; }

// A band reaches from `before` keys ahead of the diagonal to `after` keys past it.
void set_visible_keys(std::span<Sequence> sequences, int64_t mode, int64_t before, int64_t after,
                      c10::IntArrayRef prefixes = {});

}  // namespace anypu::vendor_ops::attention
