// Attention for training. The templates take the arguments of either direction, which share their names.

#include <algorithm>
#include <limits>

#include "npu/launch/launch.h"
#include "vendor_ops/attention/schemas.h"
#include "vendor_ops/cores/attention/attention.h"
#include "vendor_ops/cores/attention/cache.h"
#include "vendor_ops/cores/attention/layouts.h"

namespace anypu::vendor_ops::attention {
namespace {

// Each softmax statistic is stored this many times over.
constexpr int64_t kStatisticCopies = 8;
constexpr int64_t kCompressedPrefixRows = 3072;
constexpr int64_t kCompressedBiasRows = 1024;

#define ANYPU_FUSION_ATTENTION_CONTRACT                                                                \
  "query: float, key: query, value: query, pse: query, sink: float[head_num], atten_mask: bool|uint8," \
  "unsupported('the manual rules it out': padding_mask),"

// What both directions check and derive from the shapes.
struct TrainingShapes {
  template <typename Arguments>
  explicit TrainingShapes(const Arguments& a) : layout(a.input_layout) {
    for (char& letter : layout) letter = std::toupper(static_cast<unsigned char>(letter));
    ANYPU_EXPECT(
        layout == "BSH" || layout == "SBH" || layout == "BSND" || layout == "BNSD" || layout == "TND",
        "input_layout must be BSH, SBH, BSND, BNSD or TND, but is '", a.input_layout, "'");
    check_options(a.head_num, a.keep_prob, a.sparse_mode, a.softmax_layout);
    check_inputs(a.query, a.key, a.value, a.head_num);
    check_score_inputs(a.pse, a.atten_mask, a.sparse_mode);
  }

  bool is_packed() const { return layout == "TND"; }
  // Only the last rows of an ALiBi bias, which depends on the distance alone.
  bool is_compressed_bias(const Tensor& pse) const {
    return pse.defined() && pse.dim() == 4 && pse.sym_size(2) == kCompressedBiasRows &&
           (is_packed() || query.length > kCompressedBiasRows);
  }
  std::string_view statistics_layout() const { return is_packed() ? "TND" : "BNSD"; }
  c10::SymDimVector output() const {
    return shape_in(layout, {query.batch, query.heads, query.length, value.width});
  }
  c10::SymDimVector statistics() const {
    return shape_in(statistics_layout(), {query.batch, query.heads, query.length, kStatisticCopies});
  }
  Tensor query_heads(const Tensor& tensor) const {
    return by_heads(tensor, layout, query.heads.expect_int());
  }
  Tensor key_heads(const Tensor& tensor) const { return by_heads(tensor, layout, key.heads.expect_int()); }

  Softmax softmax(const Tensor& output, const Tensor& max, const Tensor& sum, std::string_view order) const {
    const int64_t heads = query.heads.expect_int();
    return {query_heads(output), by_heads(max, statistics_layout(), heads),
            by_heads(sum, statistics_layout(), heads), is_packed() && order.empty()};
  }

  std::string layout;
  Extent query, key, value;

 private:
  void check_options(int64_t heads, double keep, int64_t mode, std::string_view order) const {
    ANYPU_EXPECT(heads > 0, "head_num must be positive, but is ", heads);
    ANYPU_EXPECT(keep > 0 && keep <= 1, "keep_prob must be in (0, 1], but is ", keep);
    ANYPU_EXPECT(
        mode >= 0 &&
            (is_packed() ? mode <= kBandInFirstSequence && mode != kPrefix : mode <= kCompressedPrefix),
        "sparse_mode must be ", is_packed() ? "0 to 8 but not 5 for TND" : "0 to 6", ", but is ", mode);
    ANYPU_EXPECT(order.empty() || (is_packed() && order == "TND"),
                 "softmax_layout must be '', or 'TND' with that input_layout, but is '", order, "'");
  }

  void check_inputs(const Tensor& q, const Tensor& k, const Tensor& v, int64_t heads) {
    expect_rank("query", q, layout);
    expect_rank("key", k, layout);
    expect_rank("value", v, layout);
    query = extent_of(q, layout, heads);
    query.heads = heads;
    ANYPU_EXPECT(query.width > 0, "a query of shape ", q.sym_sizes(), " leaves its ", heads,
                 " heads no width");
    expect_shape("query", q, shape_in(layout, query));
    key = extent_of(k, layout, 0, query.width);
    ANYPU_EXPECT(key.heads > 0 && query.heads % key.heads == 0, "head_num, ", heads,
                 ", must be a multiple of the key's ", key.heads, " heads");
    value = extent_of(v, layout, key.heads);
    expect_shape("key", k, shape_in(layout, {query.batch, key.heads, key.length, query.width}));
    expect_shape("value", v, shape_in(layout, {query.batch, key.heads, key.length, value.width}));
  }

  // [queries, keys], or four dimensions of which the leading ones may be 1.
  void expect_scores(const char* name, const Tensor& tensor, bool is_bias) const {
    const auto fits = [&](int64_t dim, const c10::SymInt& size) {
      return tensor.sym_size(dim) == size || tensor.sym_size(dim) == 1;
    };
    const c10::SymDimVector all{query.batch, query.heads, query.length, key.length};
    ANYPU_EXPECT(
        ((tensor.dim() == 2 && !is_bias) || (tensor.dim() == 4 && fits(0, all[0]) && fits(1, all[1]))) &&
            (is_bias ? fits(-2, all[2]) : tensor.sym_size(-2) == all[2]) && tensor.sym_size(-1) == all[3],
        name, " of shape ", tensor.sym_sizes(), " does not fit scores of shape ", c10::SymIntArrayRef(all));
  }

  void check_score_inputs(const Tensor& pse, const Tensor& mask, int64_t mode) const {
    ANYPU_EXPECT_SUPPORTED(
        !pse.defined() || !is_packed() || is_compressed_bias(pse),
        "under TND, pse must have its compressed form, [sequences or 1, heads, 1024, longest key]");
    if (pse.defined() && !is_compressed_bias(pse)) expect_scores("pse", pse, /*is_bias=*/true);
    if (mask.defined() && is_compressed(mode)) {
      expect_shape("atten_mask", mask,
                   {mode == kCompressedPrefix ? kCompressedPrefixRows : kCompressedSize, kCompressedSize});
    } else if (mask.defined() && !is_packed()) {
      expect_scores("atten_mask", mask, /*is_bias=*/false);
    }
  }
};

Sequences training_sequences(const TrainingShapes& shapes, c10::IntArrayRef query_ends,
                             c10::IntArrayRef key_ends, const Tensor& mask) {
  const int64_t queries = shapes.query.length.expect_int(), keys = shapes.key.length.expect_int();
  if (!shapes.is_packed()) return whole_sequences(shapes.query.batch.expect_int(), queries, keys);
  ANYPU_EXPECT(!query_ends.empty() && query_ends.size() == key_ends.size(),
               "TND needs actual_seq_qlen and actual_seq_kvlen, equally long and not empty");
  size_t count = query_ends.size();
  while (count > 0 && query_ends[count - 1] == 0 && key_ends[count - 1] == 0) --count;
  Sequences sequences =
      packed_sequences(lengths_from_totals("actual_seq_qlen", query_ends.slice(0, count), queries),
                       lengths_from_totals("actual_seq_kvlen", key_ends.slice(0, count), keys));
  for (const Sequence& sequence : sequences) {
    ANYPU_EXPECT(!mask.defined() ||
                     (mask.dim() == 2 && mask.size(0) >= sequence.queries && mask.size(1) >= sequence.keys),
                 "atten_mask of shape ", mask.sizes(), " does not cover a sequence of ", sequence.queries,
                 " queries and ", sequence.keys, " keys");
  }
  return sequences;
}

Tensor full_mask(const auto& a) { return is_compressed(a.sparse_mode) ? Tensor() : a.atten_mask; }

void check_compressed_bias(const Tensor& pse, const Sequences& sequences, int64_t heads) {
  int64_t longest = 0;
  for (const Sequence& sequence : sequences) {
    ANYPU_EXPECT(
        sequence.queries == sequence.keys && sequence.highest <= 0 && sequence.prefix == 0,
        "a pse of 1024 rows is compressed, which needs causal attention with as many queries as keys");
    longest = std::max(longest, sequence.keys);
  }
  expect_shape("pse", pse,
               {pse.size(0) == 1 ? 1 : std::ssize(sequences), heads, kCompressedBiasRows, longest});
}

Sequences sequences_of(const auto& a, const TrainingShapes& shapes) {
  Sequences sequences = training_sequences(shapes, a.actual_seq_qlen, a.actual_seq_kvlen, full_mask(a));
  // Without a mask, attention is full whatever the other arguments say.
  set_visible_keys(sequences, a.atten_mask.defined() ? a.sparse_mode : kMask, a.pre_tockens, a.next_tockens,
                   a.prefix);
  if (shapes.is_compressed_bias(a.pse)) check_compressed_bias(a.pse, sequences, a.head_num);
  return sequences;
}

// Zero on the meta device, as with the vendor.
int64_t count_scores(const auto& a, const TrainingShapes& shapes) {
  if (is_abstract(a.query)) return 0;
  int64_t count = 0;
  for (const Sequence& sequence : sequences_of(a, shapes)) count += sequence.queries * sequence.keys;
  return count * a.head_num;
}

Problem problem_of(const auto& a, const TrainingShapes& shapes, double scale, npu::RandomDraw numbers) {
  const bool is_by_distance = shapes.is_compressed_bias(a.pse);
  return {.query = shapes.query_heads(a.query),
          .key = shapes.key_heads(a.key),
          .value = shapes.key_heads(a.value),
          .sequences = sequences_of(a, shapes),
          .scale = scale,
          .bias = is_by_distance ? Tensor() : a.pse,
          .mask = full_mask(a),
          .bias_scale = scale,
          .sink = a.sink,
          .keep = a.keep_prob,
          .numbers = numbers,
          .bias_by_distance = is_by_distance ? a.pse.select(2, -1).flip(2) : Tensor()};
}

template <typename Arguments>
Facts training_facts(const Arguments& a) {
  const TrainingShapes shapes(a);
  const Sequences sequences = sequences_of(a, shapes);
  int64_t longest_query = 0, longest_key = 0, all_queries = 0, all_keys = 0;
  int64_t excess = std::numeric_limits<int32_t>::min();
  for (const Sequence& sequence : sequences) {
    longest_query = std::max(longest_query, sequence.queries);
    longest_key = std::max(longest_key, sequence.keys);
    all_queries += sequence.queries;
    all_keys += sequence.keys;
    if (sequence.queries > 0 && sequence.keys > 0)
      excess = std::max(excess, sequence.queries - sequence.keys);
  }
  return {{"packed", fact(shapes.is_packed())},       {"batch", fact(shapes.query.batch)},
          {"queries", fact(shapes.query.length)},     {"keys", fact(shapes.key.length)},
          {"width", fact(shapes.query.width)},        {"value_width", fact(shapes.value.width)},
          {"sequences", fact(std::ssize(sequences))}, {"excess_queries", fact(excess)},
          {"longest_query", fact(longest_query)},     {"longest_key", fact(longest_key)},
          {"all_queries", fact(all_queries)},         {"all_keys", fact(all_keys)}};
}

// Along the batch or the heads, which are dimension `of_scores` of the scores and `dim` of the query.
template <typename Arguments>
Split split_attention(const Arguments& a, int64_t of_scores, int64_t dim) {
  Split split{{{"query", dim}, {"key", dim}, {"value", dim}}, {dim, of_scores, of_scores}};
  const auto varies = [&](const Tensor& t) {
    return t.defined() && t.dim() == 4 && t.sym_size(of_scores) > 1;
  };
  const bool is_heads = of_scores == 1;
  if (varies(a.pse)) split.arguments.emplace_back("pse", of_scores);
  if (varies(a.atten_mask)) split.arguments.emplace_back("atten_mask", of_scores);
  if (is_heads) {
    split.arguments.emplace_back("sink", 0);
    split.counted_by = "head_num";
  }
  if constexpr (requires { a.dy; }) {
    split.arguments.insert(
        split.arguments.end(),
        {{"dy", dim}, {"attention_in", dim}, {"softmax_max", of_scores}, {"softmax_sum", of_scores}});
    split.results = {dim, dim, dim, varies(a.pse) ? of_scores : Split::kPartial};
    if (a.sink.defined()) split.results.push_back(is_heads ? 0 : Split::kPartial);
  }
  return split;
}

// DTensor cannot divide lists of lengths. Under dropout, ranks with equal seeds would drop the same entries.
template <typename Arguments>
Splits split_batch_or_heads(const Arguments& a) {
  const TrainingShapes shapes(a);
  if (shapes.is_packed() || !a.prefix.empty() || a.keep_prob < 1) return {};
  Splits splits{split_attention(a, 0, static_cast<int64_t>(shapes.layout.find('B')))};
  if (const size_t heads = shapes.layout.find('N'); heads != std::string::npos)
    splits.push_back(split_attention(a, 1, static_cast<int64_t>(heads)));
  return splits;
}

const Define<NpuFusionAttention> kFusionAttention({
    .contract = ANYPU_FUSION_ATTENTION_CONTRACT "dropout_mask: uint8",
    .prepare = [](const auto& a) -> Outputs {
      const TrainingShapes shapes(a);
      const Output statistics = Output::tensor(shapes.statistics(), at::kFloat);
      return {Output::tensor(shapes.output(), a.query.scalar_type()),
              statistics,
              statistics,
              Output::tensor({0}, a.query.scalar_type()),
              Output::seed(a.seed),
              Output::offset(a.offset),
              Output::known(count_scores(a, shapes))};
    },
    .splits = split_batch_or_heads,
    .facts = training_facts,
    .draws =
        [](const auto& a) {
          return a.keep_prob < 1 && !a.dropout_mask.defined() && count_scores(a, TrainingShapes(a)) > 0;
        },
    .compute =
        [](const auto& a, Results out) {
          const TrainingShapes shapes(a);
          Problem problem = problem_of(a, shapes, a.scale, a.call.numbers);
          // As on a card, the gradient never sees it, and makes a mask from the `seed` and `offset` given.
          problem.dropout_mask = a.dropout_mask;
          attend(problem, shapes.softmax(out[0], out[1], out[2], a.softmax_layout));
        },
    .gradient = R"(
        npu_fusion_attention_grad(dy=grad[0], attention_in=result[0], softmax_max=result[1],
                                  softmax_sum=result[2], seed=result[4], offset=result[5], numels=result[6],
                                  scale_value=scale)
        -> query, key, value, pse, sink)",
});

Outputs gradient_outputs(const auto& a, const TrainingShapes& shapes) {
  expect_shape("dy", a.dy, shapes.output());
  expect_shape("attention_in", a.attention_in, shapes.output());
  expect_shape("softmax_max", a.softmax_max, shapes.statistics());
  expect_shape("softmax_sum", a.softmax_sum, shapes.statistics());
  return {Output::like(a.query), Output::like(a.key), Output::like(a.value), Output::like(a.pse),
          a.sink.defined() ? Output::like(a.sink) : Output::tensor({0}, at::kFloat)};
}

Outputs prepare_attention_grad(const NpuFusionAttentionGrad& a) {
  const TrainingShapes shapes(a);
  Outputs outputs = gradient_outputs(a, shapes);
  // A traced graph holds the meta device's zeros in place of the seed, and would drop other entries.
  const int64_t scores = count_scores(a, shapes);
  ANYPU_EXPECT(a.keep_prob == 1 || scores == 0 || a.numels == scores,
               "dropout needs the seed, offset and numels that the forward call returned, but numels is ",
               a.numels, " and not ", scores);
  return outputs;
}

void compute_attention_grad(const auto& a, int64_t seed, int64_t offset, Results out) {
  const TrainingShapes shapes(a);
  if (shapes.is_compressed_bias(a.pse)) out[3].zero_();
  const npu::RandomDraw named{static_cast<uint64_t>(seed), static_cast<uint64_t>(offset)};
  attend_backward(
      problem_of(a, shapes, a.scale_value, a.keep_prob < 1 ? npu::resolve(named) : named),
      shapes.softmax(a.attention_in, a.softmax_max.contiguous(), a.softmax_sum.contiguous(),
                     a.softmax_layout),
      shapes.query_heads(a.dy),
      {shapes.query_heads(out[0]), shapes.key_heads(out[1]), shapes.key_heads(out[2]),
       shapes.is_compressed_bias(a.pse) ? Tensor() : out[3], a.sink.defined() ? out[4] : Tensor()});
}

const Define<NpuFusionAttentionGrad> kFusionAttentionGrad({
    .contract = ANYPU_FUSION_ATTENTION_CONTRACT R"(
        dy: float, attention_in: float, softmax_max: float, softmax_sum: float,
        attention_in = given, softmax_max = given, softmax_sum = given)",
    .prepare = prepare_attention_grad,
    .splits = split_batch_or_heads,
    .facts = training_facts,
    .compute = [](const auto& a, Results out) { compute_attention_grad(a, a.seed, a.offset, out); },
});

// The third version keeps in tensors what a trace would otherwise hold as constants. These members hide them.
template <typename Arguments>
struct WithListedLengths : Arguments {
  explicit WithListedLengths(const Arguments& a) : Arguments(a) {
    if (is_abstract(a.query)) return;
    for (const c10::SymInt& length : a.prefix) prefix.push_back(length.expect_int());
    actual_seq_qlen = indices_in(a.actual_seq_qlen);
    actual_seq_kvlen = indices_in(a.actual_seq_kvlen);
  }

  std::vector<int64_t> prefix, actual_seq_qlen, actual_seq_kvlen;
};

#define ANYPU_TENSOR_LENGTHS "actual_seq_qlen: index[sequences], actual_seq_kvlen: index[sequences]"

const Define<NpuFusionAttentionV3> kTraceableAttention({
    .contract = ANYPU_FUSION_ATTENTION_CONTRACT ANYPU_TENSOR_LENGTHS,
    .prepare = [](const auto& a) -> Outputs {
      const TrainingShapes shapes(a);
      count_scores(WithListedLengths(a), shapes);
      const Output statistics = Output::tensor(shapes.statistics(), at::kFloat),
                   number = Output::tensor({1}, at::kLong);
      return {Output::tensor(shapes.output(), a.query.scalar_type()),
              statistics,
              statistics,
              Output::tensor({0}, a.query.scalar_type()),
              number,
              number};
    },
    .splits = split_batch_or_heads,
    .facts = [](const auto& a) { return training_facts(WithListedLengths(a)); },
    .draws = [](const auto& a) { return a.keep_prob < 1; },
    .compute =
        [](const auto& a, Results out) {
          const TrainingShapes shapes(a);
          attend(problem_of(WithListedLengths(a), shapes, a.scale, a.call.numbers),
                 shapes.softmax(out[0], out[1], out[2], a.softmax_layout));
          out[4].fill_(static_cast<int64_t>(a.call.numbers.seed));
          out[5].fill_(static_cast<int64_t>(a.call.numbers.offset));
        },
    .gradient = R"(
        npu_fusion_attention_grad_v3(dy=grad[0], attention_in=result[0], softmax_max=result[1],
                                     softmax_sum=result[2], seed=result[4], offset=result[5], scale_value=scale)
        -> query, key, value, pse, sink)",
});

const Define<NpuFusionAttentionGradV3> kTraceableAttentionGrad({
    .contract = ANYPU_FUSION_ATTENTION_CONTRACT ANYPU_TENSOR_LENGTHS R"(,
        dy: float, attention_in: float, softmax_max: float, softmax_sum: float, seed: int64, offset: int64,
        attention_in = given, softmax_max = given, softmax_sum = given)",
    .prepare =
        [](const auto& a) {
          const TrainingShapes shapes(a);
          count_scores(WithListedLengths(a), shapes);
          ANYPU_EXPECT(a.keep_prob == 1 || (a.seed.defined() && a.offset.defined() &&
                                            a.seed.sym_numel() == 1 && a.offset.sym_numel() == 1),
                       "dropout needs the seed and offset that the forward call returned");
          return gradient_outputs(a, shapes);
        },
    .splits = split_batch_or_heads,
    .facts = [](const auto& a) { return training_facts(WithListedLengths(a)); },
    .compute =
        [](const auto& a, Results out) {
          const auto number = [&](const Tensor& given) {
            return a.keep_prob < 1 ? given.item<int64_t>() : 0;
          };
          compute_attention_grad(WithListedLengths(a), number(a.seed), number(a.offset), out);
        },
});

#undef ANYPU_TENSOR_LENGTHS

}  // namespace
}  // namespace anypu::vendor_ops::attention
