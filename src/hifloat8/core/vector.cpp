#include "hifloat8/core/vector.h"

#include <cstring>

#include "base/instruction_set.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace anypu::hifloat8::core {

#ifdef __x86_64__
namespace {

using Sixteen = std::array<uint8_t, 16>;

// By the exponent's magnitude: half a step in units of bfloat16's last bit, and the codes of 2^E and 2^-E.
constexpr Sixteen kHalfStep{8, 8, 8, 8, 16, 16, 16, 16, 32, 32, 32, 32, 32, 32, 32, 32};
constexpr Sixteen kPowers{0x08, 0x10, 0x20, 0x28, 0x40, 0x44, 0x48, 0x4c,
                          0x60, 0x62, 0x64, 0x66, 0x68, 0x6a, 0x6c, 0x6e};
constexpr Sixteen kNegativePowers{0x08, 0x18, 0x30, 0x38, 0x50, 0x54, 0x58, 0x5c,
                                  0x70, 0x72, 0x74, 0x76, 0x78, 0x7a, 0x7c, 0x7e};
// Three mantissa bits cut to two, and then to one.
constexpr Sixteen kShortMantissas{0, 0, 1, 1, 2, 2, 3, 3, 0, 0, 0, 0, 1, 1, 1, 1};

#define ANYPU_INLINE ANYPU_TARGET __attribute__((always_inline)) inline

// Packing and unpacking work within 128-bit lanes. The permutations keep the elements in order.
namespace avx2 {
#define ANYPU_TARGET ANYPU_AVX2

using Native = __m256i;
constexpr size_t kWidth = 32;

ANYPU_INLINE __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
ANYPU_INLINE Native load_float16(const void* from) { return Native(_mm256_cvtph_ps(load_128(from))); }
ANYPU_INLINE Native lookup(const uint8_t* sixteen, Native index) {
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(sixteen)), index);
}
ANYPU_INLINE Native reorder(Native vector) { return _mm256_permute4x64_epi64(vector, 0xd8); }
ANYPU_INLINE Native narrow_dwords(Native a, Native b) { return reorder(_mm256_packus_epi32(a, b)); }
ANYPU_INLINE Native narrow_words(Native a, Native b) { return reorder(_mm256_packus_epi16(a, b)); }
template <bool kUpper>
ANYPU_INLINE Native interleave_bytes(Native a, Native b) {
  return kUpper ? _mm256_unpackhi_epi8(reorder(a), reorder(b)) : _mm256_unpacklo_epi8(reorder(a), reorder(b));
}
template <bool kUpper>
ANYPU_INLINE Native interleave_words(Native a, Native b) {
  return kUpper ? _mm256_unpackhi_epi16(reorder(a), reorder(b))
                : _mm256_unpacklo_epi16(reorder(a), reorder(b));
}

#include "hifloat8/core/vector_kernels.inc"
#undef ANYPU_TARGET
}  // namespace avx2

// The masked forms, with every lane on, avoid GCC 12's false warnings about uninitialized vectors.
namespace avx512 {
#define ANYPU_TARGET ANYPU_AVX512

using Native = __m512i;
constexpr size_t kWidth = 64;

ANYPU_INLINE __m256i load_256(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
ANYPU_INLINE Native load_float16(const void* from) {
  return Native(_mm512_maskz_cvtph_ps(0xffff, load_256(from)));
}
ANYPU_INLINE Native lookup(const uint8_t* sixteen, Native index) {
  const __m128i table = _mm_loadu_si128(reinterpret_cast<const __m128i*>(sixteen));
  return _mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, table), index);
}
ANYPU_INLINE Native collect(Native vector) {
  return _mm512_maskz_permutexvar_epi64(0xff, Native{0, 2, 4, 6, 1, 3, 5, 7}, vector);
}
ANYPU_INLINE Native spread(Native vector) {
  return _mm512_maskz_permutexvar_epi64(0xff, Native{0, 4, 1, 5, 2, 6, 3, 7}, vector);
}
ANYPU_INLINE Native narrow_dwords(Native a, Native b) { return collect(_mm512_packus_epi32(a, b)); }
ANYPU_INLINE Native narrow_words(Native a, Native b) { return collect(_mm512_packus_epi16(a, b)); }
template <bool kUpper>
ANYPU_INLINE Native interleave_bytes(Native a, Native b) {
  return kUpper ? _mm512_unpackhi_epi8(spread(a), spread(b)) : _mm512_unpacklo_epi8(spread(a), spread(b));
}
template <bool kUpper>
ANYPU_INLINE Native interleave_words(Native a, Native b) {
  return kUpper ? _mm512_unpackhi_epi16(spread(a), spread(b)) : _mm512_unpacklo_epi16(spread(a), spread(b));
}

#include "hifloat8/core/vector_kernels.inc"
#undef ANYPU_TARGET
}  // namespace avx512

#undef ANYPU_INLINE

}  // namespace

size_t encode_vectors(const void* values, uint8_t* codes, size_t count, Encoding encoding) {
  const InstructionSet set = instruction_set();
  if (set == InstructionSet::kPortable) return 0;
  const auto kernel = set == InstructionSet::kAvx512
                          ? (encoding.hybrid ? avx512::encode_from<true> : avx512::encode_from<false>)
                          : (encoding.hybrid ? avx2::encode_from<true> : avx2::encode_from<false>);
  return kernel(static_cast<const char*>(values), codes, count, encoding);
}

size_t decode_vectors(const uint8_t* codes, void* values, size_t count, Format format,
                      const DecodeTable& table) {
  const InstructionSet set = instruction_set();
  if (set == InstructionSet::kPortable) return 0;
  const auto kernel = set == InstructionSet::kAvx512 ? avx512::decode_blocks : avx2::decode_blocks;
  return kernel(codes, static_cast<char*>(values), count, format, table);
}
#else
size_t encode_vectors(const void*, uint8_t*, size_t, Encoding) { return 0; }
size_t decode_vectors(const uint8_t*, void*, size_t, Format, const DecodeTable&) { return 0; }
#endif

}  // namespace anypu::hifloat8::core
