// Copies whole sequences out of a paged cache.

#include <algorithm>
#include <numeric>

#include <ATen/ops/cat.h>

#include "vendor_ops/attention/schemas.h"
#include "vendor_ops/cores/attention/cache.h"

namespace anypu::vendor_ops::attention {
namespace {

struct Gather {
  Tensor key_cache, value_cache, table, lengths, starts, key, value;
  bool are_totals;
};

Gather gather_of(const auto& a) {
  return {a.key_cache,  a.value_cache, a.block_tables, a.seq_lens,
          a.seq_offset, a.key,         a.value,        a.is_seq_lens_cumsum};
}

Gather gather_of(const AtbNpuPagedCacheLoadOut& a) {
  return {a.key_cache, a.value_cache, a.block_table, a.context_lens, a.seq_starts, a.key, a.value, a.cumsum};
}

bool is_plain_for(const Tensor& cache, const Tensor& tokens) {
  return tokens.sym_sizes().slice(1) == cache.sym_sizes().slice(2);
}

void check_gather(const Gather& a) {
  for (const auto& [name, cache, tokens] :
       {std::tuple("key", a.key_cache, a.key), {"value", a.value_cache, a.value}}) {
    ANYPU_EXPECT(is_plain_for(cache, tokens) || (cache.sym_size(3) == nz_piece(cache) &&
                                                 cache.sym_size(1) * cache.sym_size(3) ==
                                                     c10::multiply_integers(tokens.sym_sizes().slice(1))),
                 name, " of shape ", tokens.sym_sizes(), " cannot hold the tokens of a cache of shape ",
                 cache.sym_sizes());
  }
  ANYPU_EXPECT(a.key_cache.sym_numel() > 0 && a.value_cache.sym_numel() > 0, "the caches cannot be empty");
  const c10::SymInt sequences = a.lengths.sym_size(0) - (a.are_totals ? 1 : 0);
  ANYPU_EXPECT(sequences >= 0 && a.table.sym_size(0) >= sequences &&
                   (!a.starts.defined() || a.starts.sym_size(0) >= sequences),
               "the table and the starts need a row for each of the ", sequences, " sequences");
}

// As many as there is room for. The kernel rounds a start down to its block.
Tensor gathered_slots(const Gather& a, const Tensor& cache) {
  const std::vector<int64_t> lengths = indices_in(a.lengths), starts = indices_in(a.starts);
  Tensors slots{a.table.new_empty({0}, at::kLong)};
  int64_t room = a.key.size(0);
  for (int64_t i = 0; i + int64_t{a.are_totals} < std::ssize(lengths); ++i) {
    const int64_t length =
        std::clamp<int64_t>(a.are_totals ? lengths[i + 1] - lengths[i] : lengths[i], 0, room);
    const int64_t first = starts.empty() ? 0 : std::max<int64_t>(starts[i], 0) / cache.size(1);
    slots.push_back(slots_in(cache, a.table[i].slice(0, first), length));
    room -= length;
  }
  return at::cat(slots);
}

Tensor slots_first(const Tensor& cache, const Tensor& tokens) {
  return is_plain_for(cache, tokens) ? cache : cache.transpose(1, 2);
}

// A token whose block is not in the cache reads as zeros.
void gather_tokens(const Gather& a) {
  for (const auto& [stored, tokens] : {std::pair(a.key_cache, a.key), {a.value_cache, a.value}}) {
    const Tensor cache = slots_first(stored, tokens), slots = gathered_slots(a, cache);
    const Tensor rows = (slots >= 0).nonzero().squeeze(1), filled = tokens.narrow(0, 0, slots.size(0));
    c10::DimVector shape(tokens.sizes());
    shape[0] = rows.size(0);
    filled.zero_().index_put_(c10::List<std::optional<Tensor>>{rows},
                              read_slots(cache, slots).reshape(shape));
  }
}

Tensor gathered_part(const Gather& a, const Tensor& whole) {
  const Tensor cache = slots_first(whole, whole.sizes() == a.key_cache.sizes() ? a.key : a.value);
  return read_slots(cache, gathered_slots(a, cache));
}

template <typename Arguments>
Operator<Arguments> gathering(const char* contract) {
  return {
      .contract = contract,
      .check = [](const Arguments& a, Sizes&) { check_gather(gather_of(a)); },
      .compute = [](const Arguments& a, Results) { gather_tokens(gather_of(a)); },
      .picks = [](const Arguments& a, const Tensor& whole) { return gathered_part(gather_of(a), whole); }};
}

#define ANYPU_GATHER_CONTRACT                                                                               \
  "key_cache: any[blocks, a, b, c], value_cache: any[blocks, d, e, f], block_tables: index[rows, columns]," \
  "seq_lens: index[lengths], seq_offset: index[starts],"                                                    \
  "key: key_cache[tokens, +key_token], value: value_cache[tokens, +value_token]"

const Define kGather(gathering<NpuGatherPaKvCache>(ANYPU_GATHER_CONTRACT));

const Define<NpuGatherPaKvCacheFunctional> kGatherIntoCopies({
    .contract = ANYPU_GATHER_CONTRACT " -> like(key), like(value)",
    .check = [](const auto& a, Sizes&) { check_gather(gather_of(a)); },
    .compute =
        [](const auto& a, Results out) {
          Gather copies = gather_of(a);
          copies.key = out[0].copy_(a.key);
          copies.value = out[1].copy_(a.value);
          gather_tokens(copies);
        },
});

#undef ANYPU_GATHER_CONTRACT

const Define kCacheLoadOut(gathering<AtbNpuPagedCacheLoadOut>(R"(
    key_cache: float16|bfloat16|int8[blocks, a, b, c], value_cache: key_cache[blocks, d, e, f],
    block_table: int32[rows, columns], context_lens: int32[lengths], seq_starts: int32[starts],
    key: key_cache[tokens, +key_token], value: value_cache[tokens, +value_token])"));

// As the vendor's does, it waits for the lengths, which give the size of its results.
const Define<AtbNpuPagedCacheLoad> kCacheLoad({
    .contract =
        "key_cache: any[blocks, a, b, c], value_cache: any[blocks, d, e, f], context_lens: int32[lengths]",
    .compose = [](const auto& a) -> Tensors {
      const std::vector<int64_t> lengths = indices_in(a.context_lens);
      ANYPU_EXPECT(std::ranges::all_of(lengths, [](int64_t length) { return length >= 0; }),
                   "context_lens cannot be negative, but is ", c10::IntArrayRef(lengths));
      const int64_t tokens =
          a.cumsum && !lengths.empty() ? lengths.back() : std::reduce(lengths.begin(), lengths.end());
      const auto room_for = [&](const Tensor& cache) {
        return cache.new_empty({tokens, cache.size(2), cache.size(3)});
      };
      const Tensor key = room_for(a.key_cache), value = room_for(a.value_cache);
      a.call.call("atb::npu_paged_cache_load.out", {{"key", key}, {"value", value}});
      return {key, value};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
