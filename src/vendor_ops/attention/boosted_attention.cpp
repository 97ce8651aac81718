// The attention operators of the namespace atb. All take packed queries, and each sequence's own length.

#include <algorithm>
#include <array>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "vendor_ops/attention/schemas.h"
#include "vendor_ops/cores/attention/attention.h"
#include "vendor_ops/cores/attention/cache.h"
#include "vendor_ops/cores/attention/layouts.h"
#include "vendor_ops/framework/overload.h"

namespace anypu::vendor_ops::attention {
namespace {

// A tensor on either side, or a list.
struct Lengths {
  Lengths() = default;
  Lengths(Tensor given) : tensor(std::move(given)), is_given(true) {}
  Lengths(std::vector<c10::SymInt> given) : list(std::move(given)), is_given(true) {}

  c10::SymInt count() const { return tensor.defined() ? tensor.sym_numel() : c10::SymInt(std::ssize(list)); }
  std::vector<int64_t> values() const {
    return tensor.defined() ? indices_in(tensor) : C10_AS_INTARRAYREF_SLOW(list).vec();
  }

  Tensor tensor;
  std::vector<c10::SymInt> list;
  bool is_given = false;
};

enum class Masking {
  kNone,
  // From the bottom right. The mask only stands for it.
  kCausal,
  // Each sequence takes the top left corner. It is added to the scores, except that in bfloat16 a 1 hides.
  kCorner,
  // The same, with heads, and always added.
  kBias,
  // It has a row for each packed query, which is added.
  kRows
};

struct Boosted {
  Tensor query, key, value, out;
  int64_t heads, key_heads;
  double scale;
  // Without the first, each sequence has one query.
  Lengths queries, keys;
  Tensor table, mask;
  Masking masking = Masking::kNone;
  Tensor query_rope, key_rope, lse;
  // The value is then the start of the key.
  int64_t latent_width = 0;
  // ALiBi: each score gets its head's slope times the distance to this power. The mask only stands for that.
  Tensor slopes;
  double distance_power = 1;
};

int64_t key_heads_of(const Boosted& a) { return a.key_heads == 0 ? a.heads : a.key_heads; }

c10::SymInt head_width(const char* name, const Tensor& tokens, int64_t heads) {
  ANYPU_EXPECT(
      tokens.dim() == 3 ? tokens.sym_size(1) == heads : tokens.dim() == 2 && tokens.sym_size(1) % heads == 0,
      name, " must be [tokens, ", heads, ", width] or [tokens, ", heads, " * width], but is ",
      tokens.sym_sizes());
  return tokens.dim() == 3 ? tokens.sym_size(2) : tokens.sym_size(1) / heads;
}

// Gives the tokens that it holds, or those of a block.
c10::SymInt check_keys(const Boosted& a, const char* name, const Tensor& keys, const c10::SymInt& width) {
  const int64_t heads = key_heads_of(a);
  if (!a.table.defined()) {
    ANYPU_EXPECT(head_width(name, keys, heads) == width, name, " must have heads of width ", width,
                 ", but is ", keys.sym_sizes());
    return keys.sym_size(0);
  }
  if (keys.dim() == 3 && keys.sym_numel() > 0 && keys.sym_size(0) == a.key.sym_size(0) &&
      keys.sym_size(2) == width * heads)
    return keys.sym_size(1);
  const bool nz = keys.dim() == 4 && is_nz(keys, heads, width) && width % nz_piece(keys) == 0;
  ANYPU_EXPECT(keys.dim() == 4 && keys.sym_numel() > 0 && keys.sym_size(0) == a.key.sym_size(0) &&
                   (nz || (keys.sym_size(2) == heads && keys.sym_size(3) == width)),
               "the cache of the ", name, " must be [blocks, block_size, ", heads, ", ", width,
               "] or in the NZ layout, but is ", keys.sym_sizes());
  return keys.sym_size(nz ? 2 : 1);
}

void check_boosted(const Boosted& a) {
  ANYPU_EXPECT(a.heads > 0 && a.key_heads >= 0 && a.heads % key_heads_of(a) == 0, "the ", a.heads,
               " heads must be a positive multiple of the key's ", a.key_heads);
  const c10::SymInt width = head_width("query", a.query, a.heads),
                    value_width = head_width("out", a.out, a.heads);
  ANYPU_EXPECT(a.out.sym_size(0) == a.query.sym_size(0), "out must have the query's tokens, but is ",
               a.out.sym_sizes());
  const c10::SymInt tokens = check_keys(a, "key", a.key, width);
  ANYPU_EXPECT(a.value.defined() ? check_keys(a, "value", a.value, value_width) == tokens
                                 : a.latent_width == value_width && value_width <= width,
               "the value must hold the key's tokens, and be as wide as out");
  ANYPU_EXPECT(
      !a.key_rope.defined() || check_keys(a, "rope part", a.key_rope, a.query_rope.sym_size(2)) == tokens,
      "the rope part must hold the key's tokens");
  const c10::SymInt count = a.keys.count();
  ANYPU_EXPECT(a.queries.is_given ? a.queries.count() == count : count <= a.query.sym_size(0),
               "the queries do not match the ", count, " lengths of the keys");
  ANYPU_EXPECT(!a.table.defined() || a.table.sym_size(0) >= count,
               "the table must have a row for each of the ", count, " sequences");
  ANYPU_EXPECT(a.masking == Masking::kNone || (a.mask.defined() && a.mask.dim() >= 2 && a.mask.dim() <= 4),
               "this kind of mask needs a mask of 2 to 4 dimensions");
}

Tensor tokens_by_heads(const Tensor& tokens, int64_t heads) {
  return by_heads(tokens, tokens.dim() == 3 ? "TND" : "TH", heads);
}

Tensor keys_for(const Boosted& a, const Tensor& keys, int64_t width) {
  const int64_t heads = key_heads_of(a);
  if (!a.table.defined()) return tokens_by_heads(keys, heads);
  if (keys.dim() == 3) return by_heads(keys, "BSH", heads);
  return is_nz(keys, heads, width) ? keys.unflatten(1, {heads, -1}).transpose(2, 3) : keys.transpose(1, 2);
}

Sequences boosted_sequences(const Boosted& a, const Problem& problem) {
  const std::vector<int64_t> keys = a.keys.values();
  const std::vector<int64_t> queries =
      a.queries.is_given ? a.queries.values() : std::vector<int64_t>(keys.size(), 1);
  Sequences sequences = packed_sequences(queries, keys);
  for (const Sequence& sequence : sequences) {
    const int64_t room =
        a.table.defined() ? problem.key.size(2) * a.table.size(1) : a.key.size(0) - sequence.first_key;
    ANYPU_EXPECT_VALUE(sequence.queries >= 0 && sequence.first_query + sequence.queries <= a.query.size(0) &&
                           sequence.keys >= 0 && sequence.keys <= room,
                       "there is no room for sequence ", sequence.index, ", with ", sequence.queries,
                       " queries and ", sequence.keys, " keys");
  }
  if (a.masking == Masking::kCausal) set_visible_keys(sequences, kBottomRightCausal, 0, 0);
  return sequences;
}

// As [sequences or 1, heads or 1, queries, keys].
Tensor boosted_bias(const Boosted& a, const Sequences& sequences) {
  int64_t queries = 0, keys = 0, tokens = 0;
  for (const Sequence& sequence : sequences) {
    queries = std::max(queries, sequence.queries);
    keys = std::max(keys, sequence.keys);
    tokens += sequence.queries;
  }
  Tensor mask = a.mask;
  // A 310P takes it in the NZ layout.
  if (mask.dim() == 4 && a.masking != Masking::kBias && mask.size(3) == nz_piece(mask))
    mask = mask.transpose(1, 2).flatten(2);
  if (mask.dim() == 3 && a.masking == Masking::kCorner) mask = mask.unsqueeze(1);
  while (mask.dim() < 4) mask = mask.unsqueeze(0);
  const int64_t rows = a.masking == Masking::kRows ? tokens : queries;
  ANYPU_EXPECT_VALUE(
      mask.size(2) >= rows && mask.size(3) >= keys && (mask.size(1) == 1 || mask.size(1) == a.heads) &&
          (mask.size(0) == 1 || mask.size(0) >= std::ssize(sequences)),
      "a mask of shape ", a.mask.sizes(), " does not cover ", rows, " queries and ", keys, " keys");
  mask = mask.narrow(2, 0, rows).narrow(3, 0, keys);
  // The kernel's factor is near the end of float32, and scaling the scores must not overflow it.
  if (a.masking == Masking::kCorner && mask.scalar_type() == at::kBFloat16)
    return (as_float(mask) * -3e38).clamp_(-1e30, 1e30);
  if (a.masking != Masking::kRows) return mask;
  Tensor bias = mask.new_zeros({std::ssize(sequences), 1, queries, keys});
  for (const Sequence& sequence : sequences) {
    bias[sequence.index][0]
        .narrow(0, 0, sequence.queries)
        .copy_(mask[0][0].narrow(0, sequence.first_query, sequence.queries));
  }
  return bias;
}

void compute_boosted(const Boosted& a) {
  const Tensor out = tokens_by_heads(a.out, a.heads);
  Problem problem{.query = tokens_by_heads(a.query, a.heads), .scale = a.scale, .block_table = a.table};
  problem.key = keys_for(a, a.key, problem.query.size(3));
  ANYPU_EXPECT_SUPPORTED(a.value.defined() || problem.key.dim() == 4 || out.size(3) % nz_piece(a.key) == 0,
                         "the value ends within a piece of the cache");
  problem.value = a.value.defined() ? keys_for(a, a.value, out.size(3))
                                    : problem.key.narrow(
                                          3, 0, out.size(3) / (problem.key.dim() == 4 ? 1 : nz_piece(a.key)));
  if (a.key_rope.defined()) {
    problem.query = at::cat({problem.query, tokens_by_heads(a.query_rope, a.heads)}, 3);
    problem.key_tail = keys_for(a, a.key_rope, a.query_rope.size(2));
  }
  problem.sequences = boosted_sequences(a, problem);
  if (a.masking > Masking::kCausal) problem.bias = boosted_bias(a, problem.sequences);
  if (a.slopes.defined() && !problem.sequences.empty()) {
    const int64_t longest = std::ranges::max(problem.sequences, {}, &Sequence::keys).keys;
    problem.bias_by_distance =
        a.slopes.outer(at::arange(longest, a.slopes.options()).pow_(a.distance_power)).unsqueeze(0);
  }
  const Tensor max = out.new_empty({1, a.heads, out.size(2), 1}, at::kFloat),
               sum = max.new_empty(max.sizes());
  attend(problem, {out, max, sum});
  if (a.lse.defined() && a.lse.numel() > 0) tokens_by_heads(a.lse, a.heads).copy_(max + sum.log());
}

Tensor boosted_part(const Boosted& a, const Tensor& whole) {
  const bool nz = a.key.dim() == 4 && is_nz(a.key, key_heads_of(a), head_width("query", a.query, a.heads));
  const Tensor cache = nz ? whole.transpose(1, 2) : whole;
  const std::vector<int64_t> lengths = a.keys.values();
  Tensors slots{a.table.new_empty({0}, at::kLong)};
  for (int64_t i = 0; i < std::ssize(lengths); ++i) {
    slots.push_back(slots_in(cache, a.table[i], std::min(lengths[i], cache.size(1) * a.table.size(1))));
  }
  return read_slots(cache, at::cat(slots));
}

// `kRead` turns the arguments into a Boosted.
template <typename Arguments, auto kRead>
Operator<Arguments> boosted(const char* contract) {
  return {.contract = contract,
          .check = [](const Arguments& a, Sizes&) { check_boosted(kRead(a)); },
          .compute = [](const Arguments& a, Results) { compute_boosted(kRead(a)); },
          .picks = [](const Arguments& a, const Tensor& whole) { return boosted_part(kRead(a), whole); }};
}

Outputs boosted_workspace(const Boosted& a) {
  check_boosted(a);
  return {Output::tensor({kWorkspaceBytes}, at::kByte)};
}

constexpr auto kDecoding = [](const auto& a) {
  return Boosted{a.query,       a.key_cache, a.value_cache,  a.out,        a.num_heads, a.num_kv_heads,
                 a.scale_value, {},          a.context_lens, a.block_table};
};

constexpr auto kDecodingWithMask = [](const auto& a) {
  Boosted call = kDecoding(a);
  call.mask = a.mask;
  call.masking = a.mask_type == 0 ? Masking::kNone : Masking::kBias;
  return call;
};

constexpr auto kDecodingLatent = [](const auto& a) {
  Boosted call{a.query,        a.key_cache,   {}, a.out,          a.num_heads,
               a.num_kv_heads, a.scale_value, {}, a.context_lens, a.block_table};
  call.latent_width = a.mla_vheadsize;
  return call;
};

template <Masking kMasking>
constexpr auto kContinuing = [](const auto& a) {
  return Boosted{a.query,       a.key_cache, a.value_cache,  a.out,         a.num_heads, a.num_kv_heads,
                 a.scale_value, a.seq_len,   a.context_lens, a.block_table, a.mask,      kMasking};
};

constexpr auto kUnmasked = [](const auto& a) {
  return Boosted{a.query,        a.key,         a.value,   a.out,    a.num_heads,
                 a.num_kv_heads, a.scale_value, a.seq_len, a.seq_len};
};

Boosted with_mask(Boosted call, const Tensor& mask, Masking masking) {
  call.mask = mask;
  call.masking = masking;
  return call;
}

template <Masking kMasking>
constexpr auto kMasked = [](const auto& a) { return with_mask(kUnmasked(a), a.mask, kMasking); };

// The types 4 and 5 are compressed ALiBi, over distances and over their roots.
Boosted with_slopes(Boosted call, const auto& a) {
  if (a.mask_type < 4) return call;
  ANYPU_EXPECT(a.slopes.defined(), "mask_type ", a.mask_type, " needs slopes");
  call.slopes = a.slopes;
  call.distance_power = a.mask_type == 4 ? 1 : 0.5;
  return call;
}

constexpr auto kMaskedByType = [](const auto& a) {
  constexpr std::array kMaskings{Masking::kNone, Masking::kCorner, Masking::kBias, Masking::kCausal};
  return with_slopes(with_mask(kUnmasked(a), a.mask, kMaskings[std::min<int64_t>(a.mask_type, 3)]), a);
};

constexpr auto kContinuingByType = [](const auto& a) {
  return with_slopes(kContinuing<Masking::kCausal>(a), a);
};

#define ANYPU_PAGED \
  "query: float16|bfloat16, key_cache: query, block_table: int32[rows, columns], out: query, "
#define ANYPU_PACKED "query: float16|bfloat16, key: query, value: query, out: query, "
constexpr const char* kDecodingContract = ANYPU_PAGED "value_cache: query, context_lens: int32[sequences]";
constexpr const char* kDecodingV2Contract =
    ANYPU_PAGED "value_cache = given, value_cache: query, mask: query, mask_type = 0|2";
#define ANYPU_CONTINUING \
  ANYPU_PAGED "value_cache: query, mask: query, seq_len: int32[sequences], context_lens: int32[sequences]"

const Define kPaged(boosted<AtbPrivateNpuPagedAttention, kDecoding>(kDecodingContract));
const Define kPagedV2(boosted<AtbPrivateNpuPagedAttentionV2Out, kDecodingWithMask>(kDecodingV2Contract));
const Define kPagedLatent(
    boosted<AtbPrivateNpuPagedAttentionMla, kDecodingLatent>(ANYPU_PAGED "context_lens: int32[sequences]"));
const Define kSplitFuse(
    boosted<AtbPrivateNpuPagedAttentionSplitfuse, kContinuing<Masking::kRows>>(ANYPU_CONTINUING));
const Define kSplitFuseV2(boosted<AtbPrivateNpuPagedAttentionSplitfuseV2, kContinuing<Masking::kCausal>>(
    ANYPU_CONTINUING ", mask_type = 5|None"));
const Define kPrefixed(
    boosted<AtbPrivateNpuFlashAttentionQlens, kContinuing<Masking::kCausal>>(ANYPU_CONTINUING));
const Define kPrefixedV2(boosted<AtbPrivateNpuFlashAttentionPrefixV2Out, kContinuingByType>(
    ANYPU_PAGED "value_cache: query, mask: query, slopes: float32[num_heads], mask_type = 3|4|5"));
const Define kFlash(boosted<AtbPrivateNpuFlashAttention, kMasked<Masking::kCorner>>(
    ANYPU_PACKED "mask: query, seq_len: int32[sequences]"));
const Define kFlashV2(boosted<AtbPrivateNpuFlashAttentionV2Out, kMaskedByType>(
    ANYPU_PACKED "mask: query, slopes: float32[num_heads], mask_type = 0|1|2|3|4|5"));
const Define kFlashV3(boosted<AtbPrivateNpuFlashAttentionV3, kMasked<Masking::kCausal>>(
    ANYPU_PACKED "mask: query, seq_len: int32[sequences], mask_type = 3|None"));
const Define kUnpadded(boosted<AtbPrivateNpuFlashAttentionUnpad, kUnmasked>(ANYPU_PACKED
                                                                            "seq_len: int32[sequences]"));
const Define kUnpaddedV2(boosted<AtbPrivateNpuFlashAttentionUnpadV2, kUnmasked>(
    ANYPU_PACKED "seq_len: int32[sequences], kernel_type = 0|2|None"));
#undef ANYPU_CONTINUING
#undef ANYPU_PACKED
#undef ANYPU_PAGED

// All is int8, with two scales for each head. A card also rounds the weights to int8, and anypu does not.
const Define<AtbPrivateNpuPagedAttentionQuant> kPagedCodes({
    .contract =
        R"(query: int8[tokens, num_heads, width], key_cache: int8, value_cache: int8, block_table: int32[rows, columns],
                   context_lens: int32[sequences], k_descale: float32[num_heads], v_descale: like(k_descale), quant_type = 3
                   when outdata_type = 1, out: float16[tokens, num_heads, value_width]
                   when outdata_type = 27, out: bfloat16[tokens, num_heads, value_width])",
    .check = [](const auto& a, Sizes&) { check_boosted(kDecoding(a)); },
    .compute =
        [](const auto& a, Results) {
          Boosted call = kDecoding(a);
          call.query = a.query * a.k_descale.unsqueeze(1);
          call.out = call.query.new_empty(a.out.sizes());
          compute_boosted(call);
          a.out.copy_(call.out.mul_(a.v_descale.unsqueeze(1)));
        },
    .picks = [](const auto& a, const Tensor& whole) { return boosted_part(kDecoding(a), whole); },
});

const Define<AtbPrivateNpuPagedAttentionGetWorkspace> kPagedWorkspace({
    .contract = kDecodingContract,
    .prepare = [](const auto& a) { return boosted_workspace(kDecoding(a)); },
});

const Define<AtbPrivateNpuPagedAttentionV2GetWorkspace> kPagedWorkspaceV2({
    .contract = kDecodingV2Contract,
    .prepare = [](const auto& a) { return boosted_workspace(kDecodingWithMask(a)); },
});

constexpr const char* kLatentContract = R"(
    unsupported('anypu lacks speculation here': mask, qseqlen), unsupported('anypu lacks int8 queries': qk_descale, pv_descale),
    q_nope: float16|bfloat16[tokens, q_headnum, width], q_rope: q_nope[tokens, q_headnum, rope_width], ctkv: q_nope,
    k_rope: q_nope, block_tables: int32[rows, columns], mask_type = None|'undefined',
    calc_type = None|'calc_type_undefined'|'calc_type_ring', cache_mode = None|'krope_ctkv'|'nzcache')";

// Until there are results, the query stands for the output, which looks like it.
Boosted latent_call(const auto& a, Results out = {}) {
  return {a.q_nope,
          a.ctkv,
          a.ctkv,
          out.empty() ? a.q_nope : out[0],
          a.q_headnum,
          a.kv_headnum,
          a.qk_scale,
          {},
          a.context_lens,
          a.block_tables,
          {},
          Masking::kNone,
          a.q_rope,
          a.k_rope,
          out.size() == 2 ? out[1] : Tensor()};
}

template <typename Arguments>
Operator<Arguments> latent(Outputs (*prepare)(const Arguments&)) {
  return {
      .contract = kLatentContract,
      .check = [](const Arguments& a, Sizes&) { check_boosted(latent_call(a)); },
      .prepare = prepare,
      .compute = [](const Arguments& a, Results out) { compute_boosted(latent_call(a, out)); },
      .picks = [](const Arguments& a, const Tensor& whole) { return boosted_part(latent_call(a), whole); }};
}

const Define kLatent(latent<AtbNpuMultiHeadLatentAttention>([](const auto& a) -> Outputs {
  return {Output::like(a.q_nope)};
}));

const Define kLatentWithLse(latent<AtbNpuMultiHeadLatentAttentionLse>([](const auto& a) -> Outputs {
  Output lse = a.call.overload->fills_out() ? Output::tensor({0}, at::kFloat) : Output::like({});
  if (a.return_lse && a.calc_type == "calc_type_ring")
    lse = Output::tensor({a.q_nope.sym_size(0), a.q_headnum, 1}, a.q_nope.scalar_type());
  return {Output::like(a.q_nope), lse};
}));

const Define<AtbPrivateNpuMultiHeadLatentAttentionGetWorkspaceLse> kLatentWorkspace({
    .contract = kLatentContract,
    .prepare = [](const auto& a) { return boosted_workspace(latent_call(a)); },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
