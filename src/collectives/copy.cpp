#include "collectives/copy.h"

#include <cstdint>
#include <cstring>

#include "base/instruction_set.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace anypu::collectives {
namespace {

void copy_portably(std::byte* to, const std::byte* from, size_t bytes) { std::memcpy(to, from, bytes); }

#ifdef __x86_64__
// memcpy chooses by the size of one piece, and its string instruction is slow on another core's lines.
template <bool kPastCaches>
ANYPU_AVX2 void copy_with_avx2(std::byte* to, const std::byte* from, size_t bytes) {
  constexpr size_t kLine = 64;
  if (bytes < 16 * kLine) return copy_portably(to, from, bytes);
  size_t done = -reinterpret_cast<uintptr_t>(to) % kLine;
  std::memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) {
    // The processor's own prefetcher stops at every page of the segment.
    __builtin_prefetch(from + done + 32 * kLine);
    const auto* source = reinterpret_cast<const __m256i*>(from + done);
    auto* target = reinterpret_cast<__m256i*>(to + done);
    const __m256i low = _mm256_loadu_si256(source), high = _mm256_loadu_si256(source + 1);
    if constexpr (kPastCaches) {
      _mm256_stream_si256(target, low);
      _mm256_stream_si256(target + 1, high);
    } else {
      _mm256_store_si256(target, low);
      _mm256_store_si256(target + 1, high);
    }
  }
  std::memcpy(to + done, from + done, bytes - done);
  if constexpr (kPastCaches) _mm_sfence();
}
#endif

}  // namespace

CopyKernel copy_kernel([[maybe_unused]] size_t total_bytes) {
#ifdef __x86_64__
  constexpr size_t kCachedBytes = size_t{8} << 20;
  if (instruction_set() >= InstructionSet::kAvx2) {
    return total_bytes >= kCachedBytes ? copy_with_avx2<true> : copy_with_avx2<false>;
  }
#endif
  return copy_portably;
}

}  // namespace anypu::collectives
