// Writes new tokens into their slots of a paged cache.

#include "vendor_ops/attention/schemas.h"
#include "vendor_ops/cores/attention/cache.h"

namespace anypu::vendor_ops::attention {
namespace {

void check_nz_cache(const char* name, const Tensor& cache, const Tensor& tokens) {
  const int64_t piece = nz_piece(cache);
  ANYPU_EXPECT(
      cache.sym_size(3) == piece && cache.sym_size(1) * piece == tokens.sym_size(1) * tokens.sym_size(2),
      "with cache_mode 'PA_NZ', which is the default, ", name, " must be [blocks, heads * width / ", piece,
      ", block_size, ", piece, "] for tokens of shape ", tokens.sym_sizes(), ", but is ", cache.sym_sizes());
}

// A view as [blocks, block_size, ...]. A cache may have any strides.
Tensor by_slots(const NpuScatterPaKvCache& a, const Tensor& cache) {
  return a.cache_mode == "PA_NZ" ? cache.transpose(1, 2) : cache;
}

const Define<NpuScatterPaKvCache> kScatterPaKvCache({
    .contract = R"(
        key: float|int8|uint8|int16|int32|float8_e5m2|float8_e4m3fn[tokens, heads, width],
        value: key[tokens, heads, value_width], slot_mapping: index[tokens],
        unsupported('anypu lacks the compressed forms': compress_lens, compress_seq_offsets, seq_lens)
        when cache_mode = 'Norm'|None,
          key_cache: key[blocks, block_size, heads, width],
          value_cache: key[blocks, block_size, heads, value_width]
        when cache_mode = 'PA_NZ',
          key_cache: key[blocks, pieces, block_size, piece],
          value_cache: key[blocks, value_pieces, block_size, piece])",
    .check =
        [](const auto& a, Sizes&) {
          if (a.cache_mode != "PA_NZ") return;
          check_nz_cache("key_cache", a.key_cache, a.key);
          check_nz_cache("value_cache", a.value_cache, a.value);
        },
    .compute =
        [](const auto& a, Results) {
          write_slots("slot_mapping", by_slots(a, a.key_cache), a.key, a.slot_mapping);
          write_slots("slot_mapping", by_slots(a, a.value_cache), a.value, a.slot_mapping);
        },
    .picks = [](const auto& a,
                const Tensor& whole) { return read_slots(by_slots(a, whole), a.slot_mapping); },
});

const Define<NpuScatterPaCacheValue> kScatterPaCache({
    .contract = R"(
        key: float|int8|uint8|int16|int32|float8_e5m2|float8_e4m3fn[tokens, heads, width],
        key_cache: key[blocks, block_size, heads, width], slot_mapping: index[tokens],
        unsupported('anypu lacks the compressed forms': compress_lens, compress_seq_offsets, seq_lens))",
    .compute = [](const auto& a,
                  Results) { write_slots("slot_mapping", a.key_cache, a.key, a.slot_mapping); },
    .picks = [](const auto& a, const Tensor& whole) { return read_slots(whole, a.slot_mapping); },
});

bool holds_nz(const Tensor& cache, const Tensor& tokens) {
  return is_nz(cache, tokens.sym_size(1), tokens.sym_size(2));
}

// `whole` is either cache.
Tensor by_slots(const AtbPrivateNpuReshapeAndCache& a, const Tensor& whole) {
  return holds_nz(a.key_cache, a.key) ? whole.transpose(1, 2) : whole;
}

const Define<AtbPrivateNpuReshapeAndCache> kReshapeAndCache({
    .contract = R"(key: float16|bfloat16|int8[tokens, heads, width], value: key[tokens, heads, value_width],
                   key_cache: key[blocks, a, b, c], value_cache: key[blocks, d, e, f], slot_indices: int32[tokens])",
    .check =
        [](const auto& a, Sizes& sizes) {
          const bool is_plain = a.key_cache.sym_sizes().slice(2) == a.key.sym_sizes().slice(1) &&
                                a.value_cache.sym_sizes().slice(2) == a.value.sym_sizes().slice(1) &&
                                sizes["a"] == sizes["d"];
          ANYPU_EXPECT(is_plain || (holds_nz(a.key_cache, a.key) && holds_nz(a.value_cache, a.value) &&
                                    sizes["b"] == sizes["e"]),
                       "key_cache and value_cache must both be [blocks, block_size, heads, width], or both "
                       "in the NZ layout, but are ",
                       a.key_cache.sym_sizes(), " and ", a.value_cache.sym_sizes());
        },
    .compute =
        [](const auto& a, Results) {
          write_slots("slot_indices", by_slots(a, a.key_cache), a.key, a.slot_indices);
          write_slots("slot_indices", by_slots(a, a.value_cache), a.value, a.slot_indices);
        },
    .picks = [](const auto& a,
                const Tensor& whole) { return read_slots(by_slots(a, whole), a.slot_indices); },
});

const Define<AtbPrivateNpuReshapeAndCacheSiso> kReshapeAndCacheOne({
    .contract =
        R"(key: float16|bfloat16|int8[tokens, heads, width], key_cache: key[blocks, block_size, heads, width],
                   slot_indices: int32[tokens])",
    .compute = [](const auto& a,
                  Results) { write_slots("slot_indices", a.key_cache, a.key, a.slot_indices); },
    .picks = [](const auto& a, const Tensor& whole) { return read_slots(whole, a.slot_indices); },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
