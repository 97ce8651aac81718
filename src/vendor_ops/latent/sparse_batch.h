#pragma once

#include "vendor_ops/cores/attention/attention.h"

// Sparse attention: an indexer picks keys for each query, and attention sees only those.
namespace anypu::vendor_ops::attention {

// Where the sequences lie. The key has one head, and the lengths are on the device.
struct SparseBatch {
  bool is_packed() const { return query_layout == "TND"; }
  bool is_paged() const { return key_layout == "PA_BSND"; }

  Tensor query, key, table, query_lengths, key_lengths;
  std::string_view query_layout, key_layout;
  int64_t mode;
};

void check_batch(const SparseBatch& a);
Sequences sparse_sequences(const SparseBatch& a);

// As [queries, ...], from a tensor in the query's layout.
Tensor queries_of(const SparseBatch& a, const Tensor& all, const Sequence& sequence);
// As [keys, width], from a tensor in the key's. It is a view, unless the keys are paged.
Tensor keys_of(const SparseBatch& a, const Tensor& all, const Sequence& sequence);
// For the sanitizer.
Tensor sparse_part(const SparseBatch& a, const Tensor& whole);

#define ANYPU_SPARSE_OPTIONS "unsupported('the kernel has no band': pre_tokens, next_tokens), "
#define ANYPU_SPARSE                                 \
  ANYPU_SPARSE_OPTIONS                               \
  "layout_query = 'BSND'|'TND', sparse_mode = 3|0, " \
  "block_table: int32[table_rows, columns], actual_seq_lengths_query: int32[query_lengths], "
#define ANYPU_SPARSE_GRADIENT ANYPU_SPARSE_OPTIONS "layout = 'BSND'|'TND'|None, sparse_mode = 3|0|None, "

}  // namespace anypu::vendor_ops::attention
