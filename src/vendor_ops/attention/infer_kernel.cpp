#include "vendor_ops/attention/infer_kernel.h"

#include <algorithm>
#include <array>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "vendor_ops/cores/attention/attention.h"
#include "vendor_ops/cores/attention/layouts.h"
#include "vendor_ops/cores/codes.h"

namespace anypu::vendor_ops::attention {
namespace {

// X_Y has its inputs in X and its output in Y.
constexpr std::array<std::string_view, 14> kInferLayouts{
    "BSH",      "BSND",      "BNSD",    "TND",     "NTD",      "NSD",       "BNSD_BSND",
    "BSH_BNSD", "BSND_BNSD", "NTD_TND", "TND_NTD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"};
constexpr int64_t kBlockAlignment = 32;

// What the query and the layout give. It is all that the operators which only allocate look at.
struct QueryShapes {
  explicit QueryShapes(const Infer& a)
      : layout(a.input_layout.substr(0, a.input_layout.find('_'))),
        output_layout(a.input_layout.substr(a.input_layout.find('_') + 1)),
        key_heads(a.num_key_value_heads == 0 ? a.num_heads : a.num_key_value_heads),
        is_paged(a.block_table.defined()) {
    ANYPU_EXPECT(std::ranges::count(kInferLayouts, a.input_layout) == 1, "input_layout must be one of ",
                 c10::Join(", ", kInferLayouts), ", but is '", a.input_layout, "'");
    ANYPU_EXPECT(a.num_heads > 0 && key_heads > 0 && a.num_heads % key_heads == 0, "num_heads, ", a.num_heads,
                 ", must be a positive multiple of num_key_value_heads, ", key_heads);
    expect_rank("query", a.query, layout);
    query = extent_of(a.query, layout, a.num_heads);
    query.heads = a.num_heads;
    expect_shape("query", a.query, shape_in(layout, query));
  }

  bool is_packed() const { return layout.find('T') != std::string_view::npos; }
  std::string_view lse_layout() const { return is_packed() ? "TND" : "BNSD"; }

  // A cache's rank gives its layout, whatever `input_layout` says. NZ cuts D into pieces of C.
  std::string_view layout_of(const Tensor& keys) const {
    if (!is_paged) return layout;
    return keys.dim() == 3 ? "BSH" : keys.dim() == 4 ? "BNSD" : "BNDSC";
  }
  Tensor keys_by_heads(const Tensor& keys) const {
    if (!keys.defined()) return keys;
    return layout_of(keys) == "BNDSC" ? keys.transpose(2, 3) : by_heads(keys, layout_of(keys), key_heads);
  }

  std::string_view layout, output_layout;
  int64_t key_heads;
  bool is_paged;
  Extent query;
};

struct InferShapes : QueryShapes {
  explicit InferShapes(const Infer& a) : QueryShapes(a) {
    if (is_paged) check_paging(a);
    key = checked_keys("key", a.key, {}, query.width);
    if (!is_paged)
      expect_shape("key", a.key, shape_in(layout, {query.batch, key_heads, key.length, key.width}));
    ANYPU_EXPECT(!is_paged || key.length == a.block_size, "block_size is ", a.block_size,
                 ", but the blocks of key, ", a.key.sym_sizes(), ", hold ", key.length, " tokens");
    value_width = checked_keys("value", a.value, key, {}).width;
    ANYPU_EXPECT(!a.sink.defined() || (is_packed() && output_layout == "TND" && value_width <= 128),
                 "learnable_sink needs the layout TND or NTD_TND, and values that are at most 128 wide");
    ANYPU_EXPECT(a.query_rope.defined() == a.key_rope.defined(),
                 "query_rope and key_rope must come together");
    if (!a.key_rope.defined()) return;
    ANYPU_EXPECT(is_paged || !is_packed() || query.width != 512,
                 "TND with rope and a width of 512 needs a block_table");
    const c10::SymInt rope_width = checked_keys("key_rope", a.key_rope, key, {}).width;
    expect_shape("query_rope", a.query_rope,
                 shape_in(layout, {query.batch, query.heads, query.length, rope_width}));
  }

  // With a cache, the key's batch is its blocks.
  Extent key;
  c10::SymInt value_width;

 private:
  void check_paging(const Infer& a) const {
    ANYPU_EXPECT(a.key.dim() >= 3 && a.key.dim() <= 5,
                 "a paged cache must have 3 to 5 dimensions, but key is ", a.key.sym_sizes());
    ANYPU_EXPECT(a.key.dim() != 4 || layout == "BNSD" || is_packed(),
                 "a cache of [blocks, heads, block_size, width] needs a query in BNSD or TND");
    ANYPU_EXPECT(a.block_size > 0 && a.block_size % (kBlockAlignment / a.key.element_size()) == 0,
                 "block_size must be a positive multiple of ", kBlockAlignment / a.key.element_size(),
                 ", but is ", a.block_size);
  }

  Extent checked_keys(const char* name, const Tensor& keys, const std::optional<Extent>& model,
                      const std::optional<c10::SymInt>& width) const {
    const std::string_view own = layout_of(keys);
    expect_rank(name, keys, own);
    Extent extent = extent_of(keys, own, key_heads);
    const bool divides = own.back() != 'H' || keys.sym_size(2) % key_heads == 0;
    if (own.back() == 'C') extent.width *= keys.sym_size(4);
    ANYPU_EXPECT(divides && extent.heads == key_heads && extent.width == width.value_or(extent.width), name,
                 " must hold ", key_heads, " heads", width ? c10::str(" of the query's width, ", *width) : "",
                 ", but has the shape ", keys.sym_sizes(), " in ", own);
    ANYPU_EXPECT(!model || (extent.batch == model->batch && extent.length == model->length), name,
                 " of shape ", keys.sym_sizes(), " must hold the same tokens as key");
    return extent;
  }
};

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

enum StepsMode : int64_t { kByChannel, kByToken, kByHead, kByHeadAndToken, kBySlot, kByHeadAndSlot };

// The shape in which the core takes a scale or an offset. `cache` has the sequences and the longest of them.
c10::DimVector steps_shape(const char* name, const Tensor& given, int64_t mode, const Extent& cache) {
  const int64_t sequences = cache.batch.expect_int(), heads = cache.heads.expect_int(),
                width = cache.width.expect_int();
  const int64_t tokens = given.dim() == 0 ? 1 : given.size(-1);
  c10::DimVector shape{1, heads, 1, mode == kByChannel ? width : 1};
  if (mode == kByChannel && given.numel() == 1) shape = {1, 1, 1, 1};
  const bool by_token = mode == kByToken || mode == kByHeadAndToken;
  if (by_token)
    shape = {sequences, mode == kByToken ? 1 : heads, std::max(tokens, cache.length.expect_int()), 1};
  ANYPU_EXPECT(given.numel() == c10::multiply_integers(shape), "in mode ", mode,
               " the scale and the offset of ", name,
               " must hold [sequences, heads, tokens, width] = ", c10::IntArrayRef(shape),
               " values, but one has the shape ", given.sizes());
  return shape;
}

// Scales that lie in blocks, as the cache does.
Tensor paged_steps(const char* name, const Tensor& given, int64_t mode, const Infer& a, int64_t heads,
                   bool arrange) {
  ANYPU_EXPECT(a.block_table.defined(), "mode ", mode, " of ", name, " needs a block_table");
  c10::SymDimVector shape{a.key.sym_size(0), a.block_size};
  if (mode == kByHeadAndSlot) shape.insert(shape.begin() + 1, heads);
  ANYPU_EXPECT(given.sym_sizes() == c10::SymIntArrayRef(shape), "in mode ", mode,
               " the scale and the offset of ", name, " must have the shape ", c10::SymIntArrayRef(shape),
               ", but one has ", given.sym_sizes());
  if (!arrange) return given;
  const Tensor blocks = (given.dim() == 2 ? given.unsqueeze(1) : given)
                            .index_select(0, a.block_table.flatten().clamp(0, given.size(0) - 1));
  return blocks.unflatten(0, a.block_table.sizes()).transpose(1, 2).flatten(2).unsqueeze(3);
}

// Without `arrange` it only checks, since a change of shape may copy.
Dequantization checked_steps(const char* name, const Infer& a, const CacheSteps& steps, const Extent& cache,
                             bool arrange) {
  ANYPU_EXPECT(steps.scale.defined() != a.key.is_floating_point(), name,
               " needs a scale if it holds integers, and takes none otherwise");
  ANYPU_EXPECT(steps.scale.defined() || !steps.offset.defined(), "the offset of ", name, " needs a scale");
  const auto arranged = [&](const Tensor& given) {
    if (!given.defined()) return given;
    if (steps.mode >= kBySlot)
      return paged_steps(name, given, steps.mode, a, cache.heads.expect_int(), arrange);
    const c10::DimVector shape = steps_shape(name, given, steps.mode, cache);
    return arrange ? given.reshape(shape) : given;
  };
  return {arranged(steps.scale), arranged(steps.offset)};
}

// The same call with each int32 of the keys and values taken apart into its 8 values of 4 bits. Without
// `copies`, they only have their shapes.
Infer with_nibbles_apart(Infer a, bool copies) {
  if (a.key.scalar_type() != at::kInt) return a;
  for (Tensor* packed : {&a.key, &a.value, &a.prefix.key, &a.prefix.value}) {
    if (!packed->defined() || packed->dim() == 0) continue;
    c10::SymDimVector shape(packed->sym_sizes());
    shape.back() *= 8;
    *packed = copies ? codes::decode(*packed, codes::held_by("key", *packed)).to(at::kChar)
                     : packed->as_strided_symint(shape, c10::SymDimVector(shape.size(), c10::SymInt(0)));
  }
  return a;
}

// With one scale for each product.
bool has_int8_queries(const Infer& a) {
  return a.query.scalar_type() == at::kChar && !a.query_scale.defined();
}

void check_query_scale(const Infer& a, const InferShapes& shapes) {
  if (!a.query_scale.defined()) return;
  ANYPU_EXPECT(
      a.query.scalar_type() == at::kChar && a.query_rope.defined() && !a.steps.result_scale.defined(),
      "dequant_scale_query needs an int8 query with a rope part, and a result that is not quantized");
  for (const CacheSteps& steps : {a.key_steps, a.value_steps}) {
    ANYPU_EXPECT(steps.scale.defined() && steps.scale.sym_numel() == 1 && steps.mode == kByChannel &&
                     !steps.offset.defined(),
                 "with dequant_scale_query, key and value each need one scale, and no offset");
  }
  ANYPU_EXPECT(a.query_scale.sym_numel() == shapes.query.batch * shapes.query.length * a.num_heads,
               "dequant_scale_query must have a value for each head of each query, but has the shape ",
               a.query_scale.sym_sizes());
}

// The kernel adds the rope parts' product to that of the codes, and only then applies both scales.
void scale_latent_queries(Problem& problem, const Infer& a, const InferShapes& shapes) {
  const c10::SymDimVector shape =
      shape_in(shapes.layout, {shapes.query.batch, a.num_heads, shapes.query.length, 1});
  problem.query = as_float(problem.query) *
                  by_heads(a.query_scale.reshape_symint(shape), shapes.layout, a.num_heads) *
                  problem.key_steps.scale;
  problem.key_steps = {};
}

Tensor one_scale(const Tensor& scale) {
  return scale.element_size() == 8 ? codes::decode(scale.view(at::kLong), *find_dtype("int64")) : scale;
}

void check_product_steps(const Infer& a, const InferShapes& shapes) {
  for (const Tensor& scale : {a.steps.scores, a.steps.weights, a.steps.sums}) {
    ANYPU_EXPECT(scale.defined() ? has_int8_queries(a) && scale.sym_numel() == 1 : !has_int8_queries(a),
                 "an int8 query, and no other, needs one scale after each product and one between them");
  }
  const Tensor &scale = a.steps.result_scale, &offset = a.steps.result_offset;
  ANYPU_EXPECT(
      !scale.defined() || scale.sym_numel() == 1 || scale.sym_numel() == shapes.value_width * a.num_heads,
      "the result's scale must have one value, or one for each channel of each head");
  ANYPU_EXPECT(!offset.defined() || (scale.defined() && offset.sym_sizes() == scale.sym_sizes()),
               "the result's offset needs a scale of the same shape");
}

Tensor quantized_result(const Infer& a, const Tensor& result) {
  const auto by_channel = [&](const Tensor& values) {
    return values.reshape({values.numel() == 1 ? 1 : a.num_heads, 1, -1});
  };
  result.mul_(by_channel(a.steps.result_scale));
  if (a.steps.result_offset.defined()) result.add_(by_channel(a.steps.result_offset));
  return result.round_().clamp_(-128, 127);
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

void add_steps(Problem& problem, const Infer& a, const InferShapes& shapes, bool arrange) {
  if (has_int8_queries(a)) {
    if (!arrange) return;
    // A card rounds the weights to int8 between the products. Here they stay in float32.
    problem.scale *= one_scale(a.steps.scores).item<double>();
    problem.value_steps.scale = (one_scale(a.steps.weights) * one_scale(a.steps.sums)).view({1, 1, 1, 1});
    return;
  }
  int64_t longest = 0;
  for (const Sequence& sequence : problem.sequences) longest = std::max(longest, sequence.keys);
  Extent cache{std::ssize(problem.sequences), shapes.key_heads, longest, shapes.key.width};
  problem.key_steps = checked_steps("key", a, a.key_steps, cache, arrange);
  cache.width = shapes.value_width;
  problem.value_steps = checked_steps("value", a, a.value_steps, cache, arrange);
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
