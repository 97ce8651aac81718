#include "vendor_ops/cores/attention/problem.h"

#include <algorithm>

namespace anypu::vendor_ops::attention {
namespace {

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

constexpr int64_t kCompressedSize = 2048;
constexpr int64_t kCompressedPrefixRows = 3072;
// Further than any sequence reaches, and safe to add to.
constexpr int64_t kUnbounded = int64_t{1} << 40;
constexpr std::array<std::string_view, 5> kLayoutNames{"BSH", "SBH", "BSND", "BNSD", "TND"};

InputLayout layout_of(const Call& call) {
  std::string name = call.text("input_layout");
  for (char& letter : name) letter = std::toupper(static_cast<unsigned char>(letter));
  const auto* found = std::ranges::find(kLayoutNames, name);
  ANYPU_EXPECT(call, found != kLayoutNames.end(),
               "input_layout must be BSH, SBH, BSND, BNSD or TND, but is '", call.text("input_layout"), "'");
  return static_cast<InputLayout>(found - kLayoutNames.begin());
}

c10::SymDimVector shape_in(InputLayout layout, const c10::SymInt& batch, const c10::SymInt& heads,
                           const c10::SymInt& length, const c10::SymInt& width) {
  if (layout == InputLayout::kBSH) return {batch, length, heads * width};
  if (layout == InputLayout::kSBH) return {length, batch, heads * width};
  if (layout == InputLayout::kBSND) return {batch, length, heads, width};
  if (layout == InputLayout::kBNSD) return {batch, heads, length, width};
  return {length, heads, width};
}

bool is_compressed(int64_t mode) { return mode != kMaskAndBand && mode != kMask && mode != kPrefix; }

void check_options(const Call& call, bool packed) {
  const double keep = call.real("keep_prob");
  ANYPU_EXPECT(call, keep > 0 && keep <= 1, "keep_prob must be in (0, 1], but is ", keep);
  const int64_t mode = call.integer("sparse_mode");
  ANYPU_EXPECT(
      call,
      mode >= 0 && (packed ? mode <= kBandInFirstSequence && mode != kPrefix : mode <= kCompressedPrefix),
      "sparse_mode must be ", packed ? "0 to 8 but not 5 for TND" : "0 to 6", ", but is ", mode);
  const std::string& order = call.text("softmax_layout");
  ANYPU_EXPECT(call, order.empty() || (packed && order == "TND"),
               "softmax_layout must be '', or 'TND' with that input_layout, but is '", order, "'");
  call.expect_absent({"padding_mask"}, "the vendor's manual rules it out");
  call.expect_absent({"dropout_mask"}, "the order of its bits is not published");
  if (packed) call.expect_absent({"pse"}, "anypu lacks its compressed form, the only one for TND");
}

// [queries, keys], or four dimensions of which the leading ones may be 1.
bool covers_scores(const Tensor& tensor, const Shapes& shapes, bool rows_may_broadcast) {
  const auto fits = [&](int64_t dim, const c10::SymInt& size) {
    return tensor.sym_size(dim) == size || tensor.sym_size(dim) == 1;
  };
  return (tensor.dim() == 2 || (tensor.dim() == 4 && fits(0, shapes.batch) && fits(1, shapes.heads))) &&
         (rows_may_broadcast ? fits(-2, shapes.queries) : tensor.sym_size(-2) == shapes.queries) &&
         tensor.sym_size(-1) == shapes.keys;
}

void check_score_inputs(const Call& call, const Shapes& shapes) {
  const c10::SymDimVector all{shapes.batch, shapes.heads, shapes.queries, shapes.keys};
  if (const Tensor pse = call.tensor("pse"); pse.defined()) {
    call.expect_same_dtype("pse", "query");
    ANYPU_EXPECT(call, pse.dim() == 4 && covers_scores(pse, shapes, true), "pse of shape ", pse.sym_sizes(),
                 " does not fit scores of shape ", c10::SymIntArrayRef(all));
  }
  if (call.tensor("sink").defined()) {
    call.floating("sink");
    call.expect_shape("sink", {shapes.heads});
  }
  const Tensor mask = call.tensor("atten_mask");
  if (!mask.defined()) return;
  ANYPU_EXPECT_OR(kType, call, mask.scalar_type() == at::kBool || mask.scalar_type() == at::kByte,
                  "atten_mask must be bool or uint8, but is ", mask.scalar_type());
  const int64_t mode = call.integer("sparse_mode");
  if (is_compressed(mode)) {
    call.expect_shape("atten_mask",
                      {mode == kCompressedPrefix ? kCompressedPrefixRows : kCompressedSize, kCompressedSize});
  } else if (shapes.layout != InputLayout::kTND) {
    ANYPU_EXPECT(call, covers_scores(mask, shapes, false), "atten_mask of shape ", mask.sym_sizes(),
                 " does not fit scores of shape ", c10::SymIntArrayRef(all));
  }
}

std::vector<Sequence> packed_sequences(const Call& call, const Shapes& shapes) {
  std::vector<int64_t> query_ends = call.integers("actual_seq_qlen");
  const std::vector<int64_t> key_ends = call.integers("actual_seq_kvlen");
  ANYPU_EXPECT(call, !query_ends.empty() && query_ends.size() == key_ends.size(),
               "TND needs actual_seq_qlen and actual_seq_kvlen, equally long and not empty");
  while (!query_ends.empty() && query_ends.back() == 0 && key_ends[query_ends.size() - 1] == 0) {
    query_ends.pop_back();
  }
  std::vector<Sequence> sequences;
  for (int64_t i = 0, query = 0, key = 0; i < std::ssize(query_ends); ++i) {
    ANYPU_EXPECT(call,
                 query <= query_ends[i] && shapes.queries >= query_ends[i] && key <= key_ends[i] &&
                     shapes.keys >= key_ends[i],
                 "actual_seq_qlen and actual_seq_kvlen must be running totals within the ", shapes.queries,
                 " queries and ", shapes.keys, " keys, but entry ", i, " has ", query_ends[i], " and ",
                 key_ends[i]);
    sequences.push_back({0, query, query_ends[i] - query, key, key_ends[i] - key});
    query = query_ends[i];
    key = key_ends[i];
  }
  if (const Tensor mask = full_mask(call); mask.defined()) {
    for (const Sequence& sequence : sequences) {
      ANYPU_EXPECT(
          call, mask.dim() == 2 && mask.sym_size(0) >= sequence.queries && mask.sym_size(1) >= sequence.keys,
          "atten_mask of shape ", mask.sym_sizes(), " does not cover a sequence of ", sequence.queries,
          " queries and ", sequence.keys, " keys");
    }
  }
  return sequences;
}

void set_visible_keys(const Call& call, std::vector<Sequence>& sequences) {
  // Without a mask, attention is full whatever the other arguments say.
  const int64_t given = call.tensor("atten_mask").defined() ? call.integer("sparse_mode") : kMask;
  const int64_t before = std::clamp(call.integer("pre_tockens"), -kUnbounded, kUnbounded);
  const int64_t after = std::clamp(call.integer("next_tockens"), -kUnbounded, kUnbounded);
  const std::vector<int64_t> prefixes = call.integers("prefix");
  const bool prefixed = given == kPrefix || given == kCompressedPrefix;
  ANYPU_EXPECT(call, !prefixed || prefixes.size() >= sequences.size(), "sparse_mode ", given,
               " needs a prefix for each of the ", sequences.size(), " sequences");
  for (size_t i = 0; i < sequences.size(); ++i) {
    Sequence& sequence = sequences[i];
    int64_t mode = given;
    if (given == kBandInLastSequence) mode = i + 1 == sequences.size() ? kBand : kBottomRightCausal;
    if (given == kBandInFirstSequence) mode = i == 0 ? kBand : kTopLeftCausal;
    const bool from_top_left = mode == kMaskAndBand || mode == kTopLeftCausal;
    const int64_t diagonal = from_top_left ? 0 : sequence.keys - sequence.queries;
    const bool banded = mode == kMaskAndBand || mode == kBand;
    sequence.lowest = banded ? diagonal - before : -kUnbounded;
    sequence.highest = mode == kMask ? kUnbounded : diagonal + (banded ? after : 0);
    sequence.prefix = prefixed ? prefixes[i] : 0;
    ANYPU_EXPECT(call, sequence.prefix >= 0 && sequence.prefix <= sequence.keys, "prefix ", sequence.prefix,
                 " does not lie within the ", sequence.keys, " keys");
  }
}

}  // namespace

Shapes::Shapes(const Call& call) : layout(layout_of(call)), heads(call.integer("head_num")) {
  ANYPU_EXPECT(call, heads > 0, "head_num must be positive, but is ", heads);
  check_options(call, layout == InputLayout::kTND);
  const std::string_view name = kLayoutNames[static_cast<size_t>(layout)];
  for (const char* input : {"query", "key", "value"}) {
    ANYPU_EXPECT(call, call.floating(input).dim() == std::ssize(name), input, " must have ", name.size(),
                 " dimensions for ", name, ", but has the shape ", call.tensor(input).sym_sizes());
    call.expect_same_dtype(input, "query");
  }
  const auto size = [&](const char* input, char letter) {
    return call.tensor(input).sym_size(name.find(letter));
  };
  const bool packed = layout == InputLayout::kTND;
  const bool merged = name.ends_with('H');
  batch = packed ? 1 : size("query", 'B');
  queries = size("query", packed ? 'T' : 'S');
  keys = size("key", packed ? 'T' : 'S');
  const c10::SymInt width = merged ? size("query", 'H') / heads : size("query", 'D');
  ANYPU_EXPECT(call, width > 0, "a query of shape ", call.tensor("query").sym_sizes(), " leaves its ", heads,
               " heads no width");
  call.expect_shape("query", shape_in(layout, batch, heads, queries, width));
  key_heads = merged ? size("key", 'H') / width : size("key", 'N');
  ANYPU_EXPECT(call, key_heads > 0 && c10::SymInt(heads) % key_heads == 0, "head_num, ", heads,
               ", must be a multiple of the key's ", key_heads, " heads");
  value_width = merged ? size("value", 'H') / key_heads : size("value", 'D');
  call.expect_shape("key", shape_in(layout, batch, key_heads, keys, width));
  call.expect_shape("value", shape_in(layout, batch, key_heads, keys, value_width));
  check_score_inputs(call, *this);
}

c10::SymDimVector Shapes::output() const { return shape_in(layout, batch, heads, queries, value_width); }

c10::SymDimVector Shapes::statistics() const {
  return shape_in(layout == InputLayout::kTND ? layout : InputLayout::kBNSD, batch, heads, queries,
                  kStatisticCopies);
}

std::vector<Sequence> sequences_of(const Call& call, const Shapes& shapes) {
  std::vector<Sequence> sequences;
  if (shapes.layout == InputLayout::kTND) {
    sequences = packed_sequences(call, shapes);
  } else {
    for (int64_t batch = 0; batch < shapes.batch.expect_int(); ++batch) {
      sequences.push_back({batch, 0, shapes.queries.expect_int(), 0, shapes.keys.expect_int()});
    }
  }
  set_visible_keys(call, sequences);
  return sequences;
}

Tensor full_mask(const Call& call) {
  return is_compressed(call.integer("sparse_mode")) ? Tensor() : call.tensor("atten_mask");
}

Tensor by_heads(const Tensor& tensor, InputLayout layout, int64_t heads) {
  if (layout == InputLayout::kBNSD) return tensor;
  if (layout == InputLayout::kBSND) return tensor.transpose(1, 2);
  if (layout == InputLayout::kTND) return tensor.transpose(0, 1).unsqueeze(0);
  const Tensor split = tensor.unflatten(2, {heads, tensor.size(2) / heads});
  return layout == InputLayout::kBSH ? split.transpose(1, 2) : split.permute({1, 2, 0, 3});
}

Tensor statistics_of(const Call& call, const Shapes& shapes, const Tensor& all, const Sequence& sequence) {
  if (shapes.layout != InputLayout::kTND) return all[sequence.batch];
  const Tensor rows = all.narrow(0, sequence.first_query, sequence.queries);
  // By default each sequence is head-major, despite the shape.
  return call.text("softmax_layout").empty() ? rows.view({shapes.heads, sequence.queries, kStatisticCopies})
                                             : rows.transpose(0, 1);
}

}  // namespace anypu::vendor_ops::attention
