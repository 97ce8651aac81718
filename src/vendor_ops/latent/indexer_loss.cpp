// Trains the lightning indexer: the divergence of its softmax from attention's weights, averaged over the
// heads.

#include <algorithm>

#include <ATen/ops/cat.h>

#include "vendor_ops/cores/attention/sequences.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/latent/schemas.h"

namespace anypu::vendor_ops::attention {
namespace {

bool has_packed_index(const auto& a) { return a.layout == "TND"; }

Sequences indexed_sequences(const auto& a) {
  if (!has_packed_index(a))
    return whole_sequences(a.query_index.size(0), a.query_index.size(1), a.key_index.size(1));
  const auto lengths = [](const char* name, c10::SymIntArrayRef totals, const Tensor& tokens) {
    return lengths_from_totals(name, C10_AS_INTARRAYREF_SLOW(totals), tokens.size(0));
  };
  return packed_sequences(lengths("actual_seq_qlen", a.actual_seq_qlen, a.query_index),
                          lengths("actual_seq_klen", a.actual_seq_klen, a.key_index));
}

void check_index_layout(const auto& a) {
  ANYPU_EXPECT(!has_packed_index(a) ||
                   (!a.actual_seq_qlen.empty() && a.actual_seq_qlen.size() == a.actual_seq_klen.size()),
               "TND needs actual_seq_qlen and actual_seq_klen, equally long");
  const int64_t rank = has_packed_index(a) ? 3 : 4;
  ANYPU_EXPECT(a.query_index.dim() == rank && a.key_index.dim() == rank &&
                   (rank == 3 || a.query_index.sym_size(0) == a.key_index.sym_size(0)),
               "query_index and key_index must both have the layout ", a.layout.value_or("BSND"));
  if (!is_abstract(a.query_index)) indexed_sequences(a);
}

// Statistics are [batch, heads, queries, *rest], and have no batch for packed tokens.
c10::SymDimVector statistics_shape(const Tensor& queries, const c10::SymInt& heads,
                                   c10::SymIntArrayRef rest = {}) {
  c10::SymDimVector shape(queries.sym_sizes().slice(0, queries.dim() - 2));
  shape.insert(shape.end() - 1, heads);
  shape.append(rest.begin(), rest.end());
  return shape;
}

// A few queries of one sequence, and the keys that the last of them sees.
struct QueryRun {
  Tensor own(const Tensor& all) const { return is_packed ? all : all[sequence.batch]; }
  Tensor queries_in(const Tensor& all) const {
    return own(all).narrow(0, sequence.first_query + first, count);
  }
  Tensor keys_in(const Tensor& all) const { return own(all).narrow(0, sequence.first_key, keys); }
  Tensor statistics_in(const Tensor& all) const {
    return own(all).narrow(1, sequence.first_query + first, count);
  }
  // Causal from the bottom right, as [queries, keys].
  Tensor hidden(const Tensor& beside) const {
    return beside.new_ones({count, keys}, at::kBool).triu_(keys - count + 1);
  }

  bool is_packed;
  Sequence sequence;
  int64_t first, count, keys;
};

std::vector<QueryRun> query_runs(const auto& a) {
  constexpr int64_t kRunLength = 64;
  std::vector<QueryRun> runs;
  for (const Sequence& sequence : indexed_sequences(a)) {
    // Earlier queries see no key.
    for (int64_t first = std::max<int64_t>(0, sequence.queries - sequence.keys); first < sequence.queries;
         first += kRunLength) {
      const int64_t count = std::min(kRunLength, sequence.queries - first);
      runs.push_back(
          {has_packed_index(a), sequence, first, count, sequence.keys - sequence.queries + first + count});
    }
  }
  return runs;
}

struct IndexScores {
  IndexScores(const auto& a, const QueryRun& run, const Tensor& hidden)
      : query(as_float(run.queries_in(a.query_index))),
        key(as_float(run.keys_in(a.key_index).squeeze(1))),
        weights(as_float(run.queries_in(a.weights)).unsqueeze(2)),
        by_head(query.matmul(key.t()).relu_()),
        total((by_head * weights).sum(1).masked_fill_(hidden, -INFINITY)) {}

  Tensor query, key, weights;
  // [queries, heads, keys] and [queries, keys].
  Tensor by_head, total;
};

// In sparse mode 3, `pre_tokens` and `next_tokens` have no effect.
#define ANYPU_INDEX                                                                                      \
  "layout = 'BSND'|'TND'|None, sparse_mode = 3|None,"                                                    \
  "query_index: float16|bfloat16[+queries, index_heads, index_width], key_index: query_index[+keys, 1, " \
  "index_width],"                                                                                        \
  "weights: query_index|float32[*queries, index_heads]"

const Define<NpuDenseLightningIndexerSoftmaxLse> kIndexStatistics({
    .contract = ANYPU_INDEX,
    .prepare =
        [](const auto& a) {
          check_index_layout(a);
          return Outputs(2, Output::tensor(statistics_shape(a.query_index, 1), at::kFloat));
        },
    .compute =
        [](const auto& a, Results out) {
          for (const Tensor& statistic : out) statistic.zero_();
          for (const QueryRun& run : query_runs(a)) {
            const Tensor scores = IndexScores(a, run, run.hidden(a.weights)).total, max = scores.amax(1);
            run.statistics_in(out[0]).copy_(max);
            run.statistics_in(out[1]).copy_((scores - max.unsqueeze(1)).exp_().sum(1));
          }
        },
});

template <typename Arguments>
void check_index_loss(const Arguments& a, Sizes& sizes) {
  check_index_layout(a);
  ANYPU_EXPECT(sizes["key_heads"] > 0 && sizes["heads"] % sizes["key_heads"] == 0,
               "the query's heads must be a multiple of the key's");
  ANYPU_EXPECT(a.query_rope.defined() == a.key_rope.defined(), "query_rope and key_rope must come together");
  const c10::SymDimVector shape =
      statistics_shape(a.query, sizes["key_heads"], sizes["heads"] / sizes["key_heads"]);
  vendor_ops::expect_shape("softmax_max", a.softmax_max, {shape});
  vendor_ops::expect_shape("softmax_sum", a.softmax_sum, {shape});
  if constexpr (requires { a.softmax_max_index; }) {
    vendor_ops::expect_shape("softmax_max_index", a.softmax_max_index, {statistics_shape(a.query, 1)});
    vendor_ops::expect_shape("softmax_sum_index", a.softmax_sum_index, {statistics_shape(a.query, 1)});
  }
}

// As [queries, keys], from the statistics that attention returned.
Tensor mean_attention(const auto& a, const QueryRun& run, const Tensor& hidden) {
  Tensor query = run.queries_in(a.query), key = run.keys_in(a.key);
  if (a.query_rope.defined()) {
    query = at::cat({query, run.queries_in(a.query_rope)}, 2);
    key = at::cat({key, run.keys_in(a.key_rope)}, 2);
  }
  const Tensor grouped = as_float(query).unflatten(1, {key.size(1), -1}).transpose(0, 1);
  const Tensor scores = grouped.flatten(1, 2)
                            .bmm(as_float(key).permute({1, 2, 0}))
                            .unflatten(1, {run.count, -1})
                            .mul_(a.scale_value);
  scores.sub_(run.statistics_in(a.softmax_max).unsqueeze(3))
      .exp_()
      .div_(run.statistics_in(a.softmax_sum).unsqueeze(3));
  return scores.mean(c10::IntArrayRef{0, 2}).masked_fill_(hidden, 0);
}

Tensor hidden_keys(const NpuDenseLightningIndexerGradKlLoss& a, const QueryRun& run) {
  return run.hidden(a.weights);
}

// An index that names no key, such as -1, chooses none.
Tensor hidden_keys(const NpuSparseLightningIndexerGradKlLoss& a, const QueryRun& run) {
  const Tensor chosen = run.queries_in(a.sparse_indices).squeeze(1).to(at::kLong);
  const Tensor hidden =
      chosen.new_ones({run.count, run.keys + 1}, at::kBool)
          .scatter_(1, chosen.masked_fill((chosen < 0) | (chosen > run.keys), run.keys), false);
  return hidden.narrow(1, 0, run.keys) | run.hidden(chosen);
}

template <typename Arguments>
Tensors index_loss(const Arguments& a) {
  constexpr double kLeastShare = 1e-8;
  const auto zeros = [](const Tensor& like) { return like.new_zeros(like.sizes(), at::kFloat); };
  const Tensor dquery = zeros(a.query_index), dkey = zeros(a.key_index), dweights = zeros(a.weights),
               loss = dkey.new_zeros({1});
  for (const QueryRun& run : query_runs(a)) {
    const Tensor hidden = hidden_keys(a, run), wanted = mean_attention(a, run, hidden);
    const IndexScores scores(a, run, hidden);
    Tensor found;
    if constexpr (requires { a.softmax_max_index; }) {
      found = (scores.total - run.statistics_in(a.softmax_max_index).t())
                  .exp_()
                  .div_(run.statistics_in(a.softmax_sum_index).t());
    } else {
      found = scores.total.softmax(1).masked_fill_(hidden, 0);
    }
    loss.add_((wanted * (wanted.clamp_min(kLeastShare).log_() - found.clamp_min(kLeastShare).log_())).sum());
    const Tensor dtotal = (found - wanted).unsqueeze(1);
    // A card multiplies matrices in the inputs' dtype.
    const Tensor dproducts =
        as_float((dtotal * scores.weights * (scores.by_head > 0)).to(a.query_index.scalar_type()));
    run.queries_in(dweights).copy_((dtotal * scores.by_head).sum(2));
    run.queries_in(dquery).copy_(dproducts.matmul(scores.key));
    run.keys_in(dkey).squeeze(1).addmm_(dproducts.flatten(0, 1).t(), scores.query.flatten(0, 1));
  }
  return {dquery, dkey, dweights, loss};
}

#define ANYPU_INDEX_LOSS(own)                                                                      \
  ANYPU_INDEX                                                                                      \
  ", query: query_index[*queries, heads, width], key: query[*keys, key_heads, width],"             \
  "query_rope: query[*queries, heads, rope_width], key_rope: query[*keys, key_heads, rope_width]," \
  "softmax_max: float, softmax_sum: float32," own                                                  \
  "-> like(query_index), like(key_index), like(weights), float32[1]"

const Define<NpuDenseLightningIndexerGradKlLoss> kDenseIndexLoss({
    .contract = ANYPU_INDEX_LOSS("softmax_max_index: float32, softmax_sum_index: float32"),
    .check = check_index_loss,
    .reference = index_loss,
});

const Define<NpuSparseLightningIndexerGradKlLoss> kSparseIndexLoss({
    .contract = ANYPU_INDEX_LOSS("sparse_indices: int32[*queries, 1, chosen], unsupported('how they correct "
                                 "the target is not published': sinks)"),
    .check = check_index_loss,
    .reference = index_loss,
});

#undef ANYPU_INDEX_LOSS
#undef ANYPU_INDEX

}  // namespace
}  // namespace anypu::vendor_ops::attention
