#include "vendor_ops/attention/infer_kernel.h"

#include <algorithm>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "vendor_ops/attention/infer_steps.h"

namespace anypu::vendor_ops::attention {
namespace {

std::vector<int64_t> concrete(const std::vector<c10::SymInt>& lengths) {
  std::vector<int64_t> values;
  values.reserve(lengths.size());
  for (const c10::SymInt& length : lengths) values.push_back(length.expect_int());
  return values;
}

// One entry applies to all sequences, none means the whole length, and extra ones are ignored.
std::vector<int64_t> own_lengths(const char* name, std::vector<int64_t> given, int64_t count, int64_t limit) {
  if (given.size() <= 1) given.assign(count, given.empty() ? limit : int64_t{given[0]});
  ANYPU_EXPECT(std::ssize(given) >= count, name, " must have a length for each of the ", count,
               " sequences, but has ", given.size());
  given.resize(count);
  for (const int64_t length : given) {
    ANYPU_EXPECT(length >= 0 && length <= limit, name, " holds ", length, ", but there is room for ", limit,
                 " tokens");
  }
  return given;
}

Sequences infer_sequences(const Infer& a, const InferShapes& shapes) {
  const int64_t tokens = shapes.query.length.expect_int();
  std::vector<int64_t> queries = concrete(a.actual_seq_lengths), keys = concrete(a.actual_seq_lengths_kv);
  ANYPU_EXPECT(!keys.empty() || !(shapes.is_paged || shapes.is_packed()),
               "actual_seq_lengths_kv is required ",
               shapes.is_paged ? "with a block_table" : "for packed tokens");
  if (shapes.is_packed()) {
    ANYPU_EXPECT(!queries.empty() && queries.back() == tokens,
                 "actual_seq_lengths must be running totals that end at the ", tokens, " queries, but is ",
                 c10::IntArrayRef(queries));
    queries = lengths_from_totals("actual_seq_lengths", queries, tokens);
  } else {
    if (tokens == 1) queries.clear();
    queries = own_lengths("actual_seq_lengths", queries, shapes.query.batch.expect_int(), tokens);
  }
  const int64_t count = std::ssize(queries);
  ANYPU_EXPECT(!shapes.is_paged || a.block_table.size(0) == count,
               "block_table must have a row for each of the ", count, " sequences, but has the shape ",
               a.block_table.sizes());
  const int64_t room = shapes.key.length.expect_int() * (shapes.is_paged ? a.block_table.size(1) : 1);
  if (shapes.is_packed() && !shapes.is_paged) {
    ANYPU_EXPECT(std::ssize(keys) == count, "actual_seq_lengths_kv must be as long as actual_seq_lengths");
    keys = lengths_from_totals("actual_seq_lengths_kv", keys, room);
  } else {
    keys = own_lengths("actual_seq_lengths_kv", keys, count, room);
  }
  if (shapes.is_packed()) return packed_sequences(queries, keys);
  Sequences sequences;
  for (int64_t i = 0; i < count; ++i) sequences.push_back({i, i, 0, queries[i], 0, keys[i]});
  return sequences;
}

void expect_covers(const char* name, const Tensor& given, const Tensor& scores, int64_t heads,
                   const Sequences& sequences) {
  bool fits = scores.dim() == 4 && (scores.size(0) == 1 || scores.size(0) == std::ssize(sequences)) &&
              scores.size(1) == heads;
  for (const Sequence& sequence : sequences) {
    fits = fits && scores.size(2) >= sequence.queries && scores.size(3) >= sequence.keys;
  }
  ANYPU_EXPECT(fits, name, " of shape ", given.sizes(), " does not cover the scores of the ",
               sequences.size(), " sequences");
}

// Without the lengths, a padding has no effect.
bool pads_queries(const Infer& a, const InferShapes& shapes) {
  return a.query_padding_size.defined() && !a.actual_seq_lengths.empty() && shapes.query.length > 1;
}
bool pads_keys(const Infer& a) { return a.kv_padding_size.defined() && !a.actual_seq_lengths_kv.empty(); }

void align_to_the_right(Problem& problem, const Infer& a, const InferShapes& shapes) {
  if (!pads_queries(a, shapes) && !pads_keys(a)) return;
  const auto end = [](const Tensor& tokens, const Tensor& padding) {
    return tokens.size(2) - std::max<int64_t>(0, padding.item<int64_t>());
  };
  for (Sequence& sequence : problem.sequences) {
    if (pads_queries(a, shapes))
      sequence.first_query = end(problem.query, a.query_padding_size) - sequence.queries;
    if (pads_keys(a)) sequence.first_key = end(problem.key, a.kv_padding_size) - sequence.keys;
    // The kernel for single tokens then gives zeros.
    if (sequence.first_key < 0 && problem.query.size(2) == 1) sequence.first_key = sequence.keys = 0;
    ANYPU_EXPECT_VALUE(sequence.first_query >= 0 && sequence.first_key >= 0,
                       "the padding leaves no room for sequence ", sequence.index);
  }
  // These have the padding too, and the core reads them from each sequence's first token.
  for (Tensor* padded : {&problem.mask, &problem.bias, &problem.key_steps.scale, &problem.key_steps.offset,
                         &problem.value_steps.scale, &problem.value_steps.offset}) {
    if (!padded->defined()) continue;
    const bool has_scores = padded == &problem.mask || padded == &problem.bias;
    Tensors moved;
    for (const Sequence& sequence : problem.sequences) {
      const Tensor own = (*padded)[padded->size(0) == 1 ? 0 : sequence.index];
      moved.push_back(has_scores ? own.roll({-sequence.first_query, -sequence.first_key}, {1, 2})
                                 : own.roll(-sequence.first_key, 1));
    }
    *padded = at::stack(moved);
  }
}

// The same call with the prefix in every sequence. Without `copies`, the keys and values only have their
// shapes.
Infer with_prefix_joined(Infer a, bool copies) {
  ANYPU_EXPECT(a.prefix.key.defined() == a.prefix.value.defined(),
               "the prefixes of key and value must come together");
  if (!a.prefix.key.defined()) return a;
  const InferShapes shapes(a);
  ANYPU_EXPECT(
      !shapes.is_paged && !shapes.is_packed() && !a.key_rope.defined() && !a.query_padding_size.defined() &&
          !a.kv_padding_size.defined() && !has_int8_queries(a),
      "a shared prefix does not go with a cache, packed tokens, a rope part, padding or int8 queries");
  const auto dim = static_cast<int64_t>(shapes.layout.find('S'));
  expect_rank("key_shared_prefix", a.prefix.key, shapes.layout);
  const c10::SymInt room = a.prefix.key.sym_size(dim),
                    length = a.prefix.length.empty() ? room : a.prefix.length[0];
  ANYPU_EXPECT(length >= 0 && length <= room, "actual_shared_prefix_len must be from 0 to ", room,
               ", but is ", length);
  const auto join = [&](const char* name, const Tensor& prefix, const Tensor& own, const c10::SymInt& width) {
    expect_shape(name, prefix, shape_in(shapes.layout, {1, shapes.key_heads, room, width}));
    const auto shape = [&](const c10::SymInt& tokens) {
      return shape_in(shapes.layout, {shapes.query.batch, shapes.key_heads, tokens, width});
    };
    if (copies) return at::cat({prefix.narrow_symint(dim, 0, length).expand_symint(shape(length)), own}, dim);
    return own.as_strided_symint(shape(length + shapes.key.length),
                                 c10::SymDimVector(own.dim(), c10::SymInt(0)));
  };
  a.key = join("key_shared_prefix", a.prefix.key, a.key, shapes.key.width);
  a.value = join("value_shared_prefix", a.prefix.value, a.value, shapes.value_width);
  for (c10::SymInt& keys : a.actual_seq_lengths_kv) keys += length;
  return a;
}

// All but the tensors by heads. It reads no values.
Problem infer_problem(const Infer& a, const InferShapes& shapes) {
  Problem problem{.sequences = infer_sequences(a, shapes),
                  .scale = a.scale,
                  .block_table = a.block_table,
                  .bias = a.pse_shift,
                  .sink = a.sink};
  if (a.pse_shift.defined())
    expect_covers("pse_shift", a.pse_shift, a.pse_shift, a.num_heads, problem.sequences);

  const Tensor& mask = a.atten_mask;
  // The kernel for single tokens has no modes.
  const bool single =
      a.has_single_kernel && !shapes.is_packed() && shapes.query.length == 1 && !a.query_rope.defined();
  ANYPU_EXPECT(mask.defined() || single || a.sparse_mode == kMaskAndBand, "sparse_mode ", a.sparse_mode,
               " needs an atten_mask");
  if (!mask.defined()) return problem;
  const bool ignores_band = a.sparse_mode == kMaskAndBand && (pads_queries(a, shapes) || pads_keys(a));
  const int64_t mode = single || ignores_band ? kMask : a.sparse_mode;
  set_visible_keys(problem.sequences, mode, a.pre_tokens, a.next_tokens);
  if (is_compressed(mode)) {
    ANYPU_EXPECT(mask.dim() >= 2 && mask.dim() <= 4 && mask.size(-1) == kCompressedSize &&
                     mask.size(-2) == kCompressedSize && mask.numel() == kCompressedSize * kCompressedSize,
                 "sparse_mode ", mode, " needs an atten_mask of [2048, 2048], but it is ", mask.sizes());
    return problem;
  }
  problem.mask = mask.dim() == 2 ? mask.unsqueeze(single ? 1 : 0) : mask;
  if (problem.mask.dim() == 3) problem.mask = problem.mask.unsqueeze(1);
  expect_covers("atten_mask", mask, problem.mask, 1, problem.sequences);
  return problem;
}

Outputs infer_outputs(const Infer& a, const QueryShapes& shapes, const c10::SymInt& value_width,
                      at::ScalarType dtype) {
  const auto shape = [&](std::string_view layout, const c10::SymInt& width) {
    return shape_in(layout, {shapes.query.batch, shapes.query.heads, shapes.query.length, width});
  };
  return {
      Output::tensor(shape(shapes.output_layout, value_width), dtype),
      Output::tensor(a.softmax_lse_flag ? shape(shapes.lse_layout(), 1) : c10::SymDimVector{0}, at::kFloat)};
}

}  // namespace

Outputs prepare_infer_attention(const Infer& given) {
  const Infer a = with_prefix_joined(with_nibbles_apart(given, /*copies=*/false), /*copies=*/false);
  const InferShapes shapes(a);
  check_product_steps(a, shapes);
  check_query_scale(a, shapes);
  for (const Tensor& padding : {a.query_padding_size, a.kv_padding_size}) {
    ANYPU_EXPECT(!padding.defined() || (padding.sym_numel() == 1 && !shapes.is_paged && !shapes.is_packed()),
                 "a padding is one number, and does not go with a cache or packed tokens");
  }
  // A compiler's lengths may be symbols, so they are checked when its graph runs.
  if (!is_abstract(a.query) && a.query.numel() > 0) {
    Problem problem = infer_problem(a, shapes);
    add_steps(problem, a, shapes, /*arrange=*/false);
  }
  const at::ScalarType unquantized =
      has_int8_queries(a) ? at::kHalf : (a.query_scale.defined() ? a.query_rope : a.query).scalar_type();
  return infer_outputs(a, shapes, shapes.value_width,
                       a.steps.result_scale.defined() ? at::kChar : unquantized);
}

Outputs prepare_workspace(const Infer& a) {
  const InferShapes checked(with_nibbles_apart(a, /*copies=*/false));
  return {Output::tensor({kWorkspaceBytes}, at::kByte)};
}

Outputs prepare_only_outputs(const Infer& a, bool is_quantized, std::optional<int64_t> wanted) {
  const QueryShapes shapes(a);
  const std::string_view layout = shapes.layout_of(a.value);
  expect_rank("value", a.value, layout);
  c10::SymInt width = extent_of(a.value, layout, shapes.key_heads).width;
  if (layout.back() == 'C') width *= a.value.sym_size(4);
  at::ScalarType dtype = a.query.scalar_type();
  const bool follows_query = !is_quantized && a.query.element_size() > 1;
  if (!follows_query)
    dtype = is_quantized ? at::kChar : a.query_rope.defined() ? a.query_rope.scalar_type() : at::kHalf;
  if (!follows_query && wanted) dtype = torch_dtype(*wanted, "out_dtype");
  return infer_outputs(a, shapes, width, dtype);
}

Facts infer_facts(const Infer& a) {
  const InferShapes shapes(with_nibbles_apart(a, /*copies=*/false));
  const c10::SymInt rope_width =
      a.query_rope.defined() ? extent_of(a.query_rope, shapes.layout, a.num_heads).width : 0;
  return {{"packed", fact(shapes.is_packed())},      {"queries", fact(shapes.query.length)},
          {"key_heads", fact(shapes.key_heads)},     {"width", fact(shapes.query.width)},
          {"value_width", fact(shapes.value_width)}, {"rope_width", fact(rope_width)},
          {"num_heads", fact(a.num_heads)}};
}

void compute_infer_attention(const Infer& given, Results out) {
  if (given.query.numel() == 0) return;
  const Infer a = with_prefix_joined(with_nibbles_apart(given, /*copies=*/true), /*copies=*/true);
  const InferShapes shapes(a);
  Problem problem = infer_problem(a, shapes);
  add_steps(problem, a, shapes, /*arrange=*/true);
  problem.query = by_heads(a.query, shapes.layout, a.num_heads);
  if (a.query_rope.defined())
    problem.query = at::cat({problem.query, by_heads(a.query_rope, shapes.layout, a.num_heads)}, 3);
  if (a.query_scale.defined()) scale_latent_queries(problem, a, shapes);
  problem.key = shapes.keys_by_heads(a.key);
  problem.value = shapes.keys_by_heads(a.value);
  problem.key_tail = shapes.keys_by_heads(a.key_rope);
  align_to_the_right(problem, a, shapes);

  const Tensor max = a.query.new_empty(problem.query.narrow(3, 0, 1).sizes(), at::kFloat);
  const Tensor sum = max.new_empty(max.sizes());
  const Tensor result = by_heads(out[0], shapes.output_layout, a.num_heads);
  const Tensor unquantized = a.steps.result_scale.defined() ? max.new_empty(result.sizes()) : result;
  attend(problem, {unquantized, max, sum});
  if (a.steps.result_scale.defined()) result.copy_(quantized_result(a, unquantized));
  if (!a.softmax_lse_flag) return;
  // The kernel marks a query that sees no key with plus infinity.
  by_heads(out[1], shapes.lse_layout(), a.num_heads)
      .copy_((max + sum.log()).masked_fill_(sum == 0, INFINITY));
}

Tensor cached_tokens(const Infer& a, const Tensor& whole) {
  const InferShapes shapes(with_nibbles_apart(a, /*copies=*/false));
  const Tensor cache = shapes.keys_by_heads(whole);
  Tensors read{whole.new_empty({0})};
  for (const Sequence& sequence : a.query.numel() == 0 ? Sequences() : infer_sequences(a, shapes)) {
    const Tensor blocks =
        a.block_table[sequence.index].narrow(0, 0, (sequence.keys + a.block_size - 1) / a.block_size);
    read.push_back(tokens_in_blocks(cache, blocks.clamp(0, cache.size(0) - 1), sequence.keys).flatten());
  }
  return at::cat(read);
}

}  // namespace anypu::vendor_ops::attention
