#include "vendor_ops/attention/schemas.h"

namespace anypu::vendor_ops {
namespace {

// The NZ layout cuts a token's heads into pieces of this many bytes.
constexpr int64_t kNzPieceBytes = 32;

void check_nz_cache(const char* name, const Tensor& cache, const Tensor& tokens) {
  const int64_t piece = kNzPieceBytes / cache.element_size();
  ANYPU_EXPECT(
      cache.sym_size(3) == piece && cache.sym_size(1) * piece == tokens.sym_size(1) * tokens.sym_size(2),
      "with cache_mode 'PA_NZ', which is the default, ", name, " must be [blocks, heads * width / ", piece,
      ", block_size, ", piece, "] for tokens of shape ", tokens.sym_sizes(), ", but is ", cache.sym_sizes());
}

// A view as [blocks, block_size, ...]. A cache may have any strides.
Tensor by_slots(const NpuScatterPaKvCache& a, const Tensor& cache) {
  return a.cache_mode == "PA_NZ" ? cache.transpose(1, 2) : cache;
}

c10::List<std::optional<Tensor>> block_and_row(const Tensor& slots, const Tensor& cache) {
  return {slots.floor_divide(cache.size(1)), slots.remainder(cache.size(1))};
}

// Graphs pad their batches with the slot -1.
void write_slots(const Tensor& cache, const Tensor& tokens, const Tensor& slots) {
  const int64_t count = cache.size(0) * cache.size(1);
  const Tensor wrong = slots.masked_select(slots >= count);
  ANYPU_EXPECT_VALUE(wrong.numel() == 0, "slot_mapping holds ", wrong[0].item<int64_t>(),
                     ", but the cache has ", count, " slots");
  const Tensor used = (slots >= 0).nonzero().squeeze(1);
  cache.index_put_(block_and_row(slots.take(used), cache),
                   tokens.index_select(0, used).reshape({used.size(0), cache.size(2), cache.size(3)}));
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
          const Tensor slots = a.slot_mapping.to(at::kLong);
          write_slots(by_slots(a, a.key_cache), a.key, slots);
          write_slots(by_slots(a, a.value_cache), a.value, slots);
        },
    .picks =
        [](const auto& a, const Tensor& whole) {
          const Tensor cache = by_slots(a, whole), slots = a.slot_mapping.to(at::kLong);
          const Tensor valid = slots.masked_select((slots >= 0) & (slots < cache.size(0) * cache.size(1)));
          return cache.index(block_and_row(valid, cache));
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
