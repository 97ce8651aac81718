#include "vendor_ops/cores/attention/sequences.h"

#include <algorithm>

#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops::attention {

Sequences whole_sequences(int64_t batch, int64_t queries, int64_t keys) {
  Sequences sequences;
  for (int64_t index = 0; index < batch; ++index) sequences.push_back({index, index, 0, queries, 0, keys});
  return sequences;
}

std::vector<int64_t> lengths_from_totals(const char* name, c10::IntArrayRef totals, int64_t limit) {
  std::vector<int64_t> lengths;
  int64_t before = 0;
  for (const int64_t total : totals) {
    ANYPU_EXPECT(before <= total && total <= limit, name, " must be running totals within the ", limit,
                 " tokens, but is ", totals);
    lengths.push_back(total - before);
    before = total;
  }
  return lengths;
}

Sequences packed_sequences(c10::IntArrayRef queries, c10::IntArrayRef keys) {
  Sequences sequences;
  for (int64_t index = 0, query = 0, key = 0; index < std::ssize(queries); ++index) {
    sequences.push_back({0, index, query, queries[index], key, keys[index]});
    query += queries[index];
    key += keys[index];
  }
  return sequences;
}

void set_visible_keys(std::span<Sequence> sequences, int64_t mode, int64_t before, int64_t after,
                      c10::IntArrayRef prefixes) {
  before = std::clamp(before, -kUnbounded, kUnbounded);
  after = std::clamp(after, -kUnbounded, kUnbounded);
  const bool prefixed = mode == kPrefix || mode == kCompressedPrefix;
  ANYPU_EXPECT(!prefixed || prefixes.size() >= sequences.size(), "sparse_mode ", mode,
               " needs a prefix for each of the ", sequences.size(), " sequences");
  for (size_t i = 0; i < sequences.size(); ++i) {
    Sequence& sequence = sequences[i];
    int64_t own = mode;
    if (mode == kBandInLastSequence) own = i + 1 == sequences.size() ? kBand : kBottomRightCausal;
    if (mode == kBandInFirstSequence) own = i == 0 ? kBand : kTopLeftCausal;
    const bool from_top_left = own == kMaskAndBand || own == kTopLeftCausal;
    const int64_t diagonal = from_top_left ? 0 : sequence.keys - sequence.queries;
    const bool banded = own == kMaskAndBand || own == kBand;
    sequence.lowest = banded ? diagonal - before : -kUnbounded;
    sequence.highest = own == kMask ? kUnbounded : diagonal + (banded ? after : 0);
    sequence.prefix = prefixed ? prefixes[i] : 0;
    ANYPU_EXPECT(sequence.prefix >= 0 && sequence.prefix <= sequence.keys, "prefix ", sequence.prefix,
                 " does not lie within the ", sequence.keys, " keys");
  }
}

}  // namespace anypu::vendor_ops::attention
