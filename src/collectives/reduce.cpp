#include "collectives/reduce.h"

#include <cstring>
#include <type_traits>

#include "collectives/half.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace anypu::collectives {
namespace {

using Sources = std::span<const std::byte* const>;

// A format says how N stored elements become accumulators, and back.
template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  template <size_t N>
  static void load(Wide* to, const Stored* from) {
    for (size_t i = 0; i < N; ++i) to[i] = from[i];
  }
  template <size_t N>
  static void store(Stored* to, const Wide* from) {
    for (size_t i = 0; i < N; ++i) to[i] = from[i];
  }
};

template <float (*widen)(uint16_t), uint16_t (*narrow)(float)>
struct Half {
  using Stored = uint16_t;
  using Wide = float;
  template <size_t N>
  static void load(Wide* to, const Stored* from) {
    for (size_t i = 0; i < N; ++i) to[i] = widen(from[i]);
  }
  template <size_t N>
  static void store(Stored* to, const Wide* from) {
    for (size_t i = 0; i < N; ++i) to[i] = narrow(from[i]);
  }
};
using BFloat16 = Half<from_bfloat16, to_bfloat16>;
using Float16 = Half<from_float16, to_float16>;

template <Reduction kReduction, class T>
T combine(T a, T b) {
  using enum Reduction;
  // Unsigned arithmetic wraps where signed arithmetic would be undefined.
  using Ring = std::conditional_t<std::is_floating_point_v<T>, T,
                                  std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;
  if constexpr (kReduction == kSum || kReduction == kAverage) {
    return static_cast<T>(static_cast<Ring>(a) + static_cast<Ring>(b));
  } else if constexpr (kReduction == kProduct) {
    return static_cast<T>(static_cast<Ring>(a) * static_cast<Ring>(b));
  } else if constexpr (kReduction == kMin || kReduction == kMax) {
    const T best = (kReduction == kMin ? b < a : b > a) ? b : a;
    if constexpr (std::is_floating_point_v<T>) return __builtin_isnan(b) ? b : best;
    return best;
  } else if constexpr (kReduction == kAnd) {
    return a & b;
  } else if constexpr (kReduction == kOr) {
    return a | b;
  } else {
    return a ^ b;
  }
}

// One vector's worth of elements, for which the accumulators stay in a register.
template <class Format, Reduction kReduction, size_t N>
void reduce_lanes(std::byte* output, Sources sources, size_t offset) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  Wide total[N];
  Format::template load<N>(total, reinterpret_cast<const Stored*>(sources[0] + offset));
  for (const std::byte* source : sources.subspan(1)) {
    Wide next[N];
    Format::template load<N>(next, reinterpret_cast<const Stored*>(source + offset));
#pragma GCC unroll 4
    for (size_t i = 0; i < N; ++i) total[i] = combine<kReduction>(total[i], next[i]);
  }
  if constexpr (kReduction == Reduction::kAverage) {
    for (Wide& value : total) value /= static_cast<Wide>(sources.size());
  }
  Format::template store<N>(reinterpret_cast<Stored*>(output + offset), total);
}

template <class Format, Reduction kReduction>
[[gnu::flatten]] void reduce_portably(std::byte* output, Sources sources, size_t bytes) {
  constexpr size_t kLanes = 128 / sizeof(typename Format::Wide);
  constexpr size_t kSize = sizeof(typename Format::Stored);
  size_t offset = 0;
  for (; offset + kLanes * kSize <= bytes; offset += kLanes * kSize) {
    reduce_lanes<Format, kReduction, kLanes>(output, sources, offset);
  }
  for (; offset < bytes; offset += kSize) reduce_lanes<Format, kReduction, 1>(output, sources, offset);
}

#ifdef __x86_64__
struct HardwareFloat16 : Float16 {
  template <size_t N>
  [[gnu::target("avx2,f16c")]] static void load(Wide* to, const Stored* from) {
    if constexpr (N == 1) *to = _cvtsh_ss(*from);
    for (size_t i = 0; i + 8 <= N; i += 8) {
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
    }
  }
  template <size_t N>
  [[gnu::target("avx2,f16c")]] static void store(Stored* to, const Wide* from) {
    if constexpr (N == 1) *to = _cvtss_sh(*from, _MM_FROUND_TO_NEAREST_INT);
    for (size_t i = 0; i + 8 <= N; i += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    }
  }
};

template <class Format, Reduction kReduction>
[[gnu::flatten, gnu::target("avx2,f16c")]] void reduce_with_avx2(std::byte* output, Sources sources,
                                                                 size_t bytes) {
  using Best = std::conditional_t<std::is_same_v<Format, Float16>, HardwareFloat16, Format>;
  reduce_portably<Best, kReduction>(output, sources, bytes);
}
#endif

template <class Format, Reduction kReduction>
ReduceKernel best_kernel() {
#ifdef __x86_64__
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) return reduce_with_avx2<Format, kReduction>;
#endif
  return reduce_portably<Format, kReduction>;
}

template <class Format, Reduction... kOffered>
ReduceKernel choose_kernel(Reduction reduction) {
  ReduceKernel kernel = nullptr;
  ((kernel = reduction == kOffered ? best_kernel<Format, kOffered>() : kernel), ...);
  return kernel;
}

template <class Format>
ReduceKernel floating_kernel(Reduction reduction) {
  using enum Reduction;
  return choose_kernel<Format, kSum, kAverage, kProduct, kMin, kMax>(reduction);
}

template <class T>
ReduceKernel integer_kernel(Reduction reduction) {
  using enum Reduction;
  // Only the order depends on the sign.
  if (const auto kernel = choose_kernel<Plain<T>, kMin, kMax>(reduction)) return kernel;
  return choose_kernel<Plain<std::make_unsigned_t<T>>, kSum, kProduct, kAnd, kOr, kXor>(reduction);
}

}  // namespace

ReduceKernel find_reduce_kernel(DataType type, Reduction reduction) {
  using enum DataType;
  using enum Reduction;
  const bool linear = reduction == kSum || reduction == kAverage;
  switch (type) {
    case kBool:
      return integer_kernel<uint8_t>(reduction == kSum ? kOr : reduction);
    case kInt8:
      return integer_kernel<int8_t>(reduction);
    case kInt16:
      return integer_kernel<int16_t>(reduction);
    case kInt32:
      return integer_kernel<int32_t>(reduction);
    case kInt64:
      return integer_kernel<int64_t>(reduction);
    case kUInt8:
      return integer_kernel<uint8_t>(reduction);
    case kUInt16:
      return integer_kernel<uint16_t>(reduction);
    case kUInt32:
      return integer_kernel<uint32_t>(reduction);
    case kUInt64:
      return integer_kernel<uint64_t>(reduction);
    case kFloat16:
      return floating_kernel<Float16>(reduction);
    case kBFloat16:
      return floating_kernel<BFloat16>(reduction);
    case kFloat32:
      return floating_kernel<Plain<float>>(reduction);
    case kFloat64:
      return floating_kernel<Plain<double>>(reduction);
    case kComplex32:
      return linear ? floating_kernel<Float16>(reduction) : nullptr;
    case kComplex64:
      return linear ? floating_kernel<Plain<float>>(reduction) : nullptr;
    case kComplex128:
      return linear ? floating_kernel<Plain<double>>(reduction) : nullptr;
    default:
      return nullptr;
  }
}

}  // namespace anypu::collectives
