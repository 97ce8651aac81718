#include "vendor_ops/latent/sparse_batch.h"

#include <algorithm>

#include <ATen/ops/cat.h>

#include "vendor_ops/cores/attention/cache.h"
#include "vendor_ops/cores/attention/layouts.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops::attention {
namespace {

std::vector<int64_t> sparse_lengths(const char* name, const Tensor& given, bool are_totals, int64_t count,
                                    int64_t room) {
  if (!given.defined()) return std::vector(count, room);
  std::vector<int64_t> lengths = indices_in(given);
  if (are_totals) return lengths_from_totals(name, lengths, room);
  for (const int64_t length : lengths) {
    ANYPU_EXPECT_VALUE(length >= 0 && length <= room, name, " hold ", length, ", but there is room for ",
                       room, " tokens");
  }
  return lengths;
}

}  // namespace

void check_batch(const SparseBatch& a) {
  ANYPU_EXPECT(a.is_paged() || a.key_layout == a.query_layout,
               "the key's layout must be PA_BSND or the query's, but is ", a.key_layout);
  expect_rank("query", a.query, a.query_layout);
  expect_rank("key", a.key, a.is_paged() ? "BSND" : a.key_layout);
  ANYPU_EXPECT(a.query.sym_numel() > 0 && a.key.sym_numel() > 0, "query and key cannot be empty");
  ANYPU_EXPECT(a.is_paged() == a.table.defined(), "block_table goes with the layout PA_BSND");
  ANYPU_EXPECT(a.query_lengths.defined() || !a.is_packed(), "TND needs the lengths of the queries");
  ANYPU_EXPECT(a.key_lengths.defined() || a.key_layout == "BSND", a.key_layout,
               " needs the lengths of the keys");
  const c10::SymInt count = a.is_packed() ? a.query_lengths.sym_size(0) : a.query.sym_size(0);
  for (const Tensor& rows :
       {a.table, a.query_lengths, a.key_lengths, a.key_layout == "BSND" ? a.key : Tensor()}) {
    ANYPU_EXPECT(!rows.defined() || rows.sym_size(0) == count, "there are ", count,
                 " sequences, but a tensor of shape ", rows.sym_sizes(), " for them");
  }
}

Sequences sparse_sequences(const SparseBatch& a) {
  const std::vector<int64_t> queries = sparse_lengths("the lengths of the queries", a.query_lengths,
                                                      a.is_packed(), a.query.size(0), a.query.size(-3));
  const std::vector<int64_t> keys =
      sparse_lengths("the lengths of the keys", a.key_lengths, a.key_layout == "TND", a.query.size(0),
                     a.key.size(-3) * (a.is_paged() ? a.table.size(1) : 1));
  Sequences sequences = packed_sequences(queries, keys);
  for (Sequence& sequence : sequences) {
    if (!a.is_packed()) sequence = {sequence.index, sequence.index, 0, sequence.queries, 0, sequence.keys};
  }
  if (a.mode == kBottomRightCausal) set_visible_keys(sequences, a.mode, 0, 0);
  return sequences;
}

Tensor queries_of(const SparseBatch& a, const Tensor& all, const Sequence& sequence) {
  return (a.is_packed() ? all : all[sequence.index]).narrow(0, sequence.first_query, sequence.queries);
}

Tensor keys_of(const SparseBatch& a, const Tensor& all, const Sequence& sequence) {
  if (!a.is_paged())
    return (a.is_packed() ? all : all[sequence.index])
        .narrow(0, sequence.first_key, sequence.keys)
        .squeeze(1);
  const Tensor keys = read_slots(all, slots_in(all, a.table[sequence.index], sequence.keys));
  ANYPU_EXPECT_VALUE(keys.size(0) == sequence.keys, "the table gives sequence ", sequence.index,
                     " a block that the cache lacks");
  return keys.squeeze(1);
}

Tensor sparse_part(const SparseBatch& a, const Tensor& whole) {
  if (!a.is_paged()) return whole;
  const Tensor cache = whole.dim() == 3 ? whole.unsqueeze(3) : whole;
  const std::vector<int64_t> lengths = indices_in(a.key_lengths);
  std::vector<Tensor> slots{a.table.new_empty({0}, at::kLong)};
  for (int64_t i = 0; i < std::ssize(lengths); ++i) {
    slots.push_back(slots_in(cache, a.table[i], std::min(lengths[i], cache.size(1) * a.table.size(1))));
  }
  return read_slots(cache, at::cat(slots));
}

}  // namespace anypu::vendor_ops::attention
