#include "collectives/reduce.h"

#include <cstring>
#include <type_traits>

#include "base/float16.h"
#include "base/instruction_set.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace anypu::collectives {
namespace {

using Sources = std::span<const std::byte* const>;

template <class T, size_t N>
using Lanes [[gnu::vector_size(N * sizeof(T))]] = T;

// A format says how N stored elements become accumulators, and back. Vectors pass by reference, because
// the way to pass them by value depends on the instruction set.
template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  template <size_t N>
  static void load(Lanes<Wide, N>& to, const Stored* from) {
    std::memcpy(&to, from, sizeof(to));
  }
  template <size_t N>
  static void store(Stored* to, const Lanes<Wide, N>& from) {
    std::memcpy(to, &from, sizeof(from));
  }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  template <size_t N>
  static void load(Lanes<Wide, N>& to, const Stored* from) {
    Lanes<Stored, N> narrow;
    std::memcpy(&narrow, from, sizeof(narrow));
    const auto bits = __builtin_convertvector(narrow, Lanes<uint32_t, N>) << 16;
    std::memcpy(&to, &bits, sizeof(to));
  }
  template <size_t N>
  static void store(Stored* to, const Lanes<Wide, N>& from) {
    Lanes<uint32_t, N> bits;
    std::memcpy(&bits, &from, sizeof(bits));
    round_to_bfloat16(bits);
    const auto narrow = __builtin_convertvector(bits >> 16, Lanes<Stored, N>);
    std::memcpy(to, &narrow, sizeof(narrow));
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  template <size_t N>
  static void load(Lanes<Wide, N>& to, const Stored* from) {
    // Setting one lane reads the others.
    to = Lanes<Wide, N>{};
    for (size_t i = 0; i < N; ++i) to[i] = from_float16(from[i]);
  }
  template <size_t N>
  static void store(Stored* to, const Lanes<Wide, N>& from) {
    for (size_t i = 0; i < N; ++i) to[i] = to_float16(from[i]);
  }
};

template <Reduction kReduction, class Vector>
void combine(Vector& total, const Vector& next) {
  using enum Reduction;
  if constexpr (kReduction == kSum || kReduction == kAverage) {
    total += next;
  } else if constexpr (kReduction == kProduct) {
    total *= next;
  } else if constexpr (kReduction == kMin || kReduction == kMax) {
    // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
    total = ((kReduction == kMin ? next < total : next > total) | (next != next)) ? next : total;
  } else if constexpr (kReduction == kAnd) {
    total &= next;
  } else if constexpr (kReduction == kOr) {
    total |= next;
  } else {
    total ^= next;
  }
}

// Reduces kVectors vectors of N elements at a time, in registers, for as long as that many are left.
template <class Format, Reduction kReduction, size_t N, size_t kVectors>
size_t reduce_from(size_t offset, std::byte* output, Sources sources, size_t bytes) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  constexpr size_t kStride = kVectors * N * sizeof(Stored);
  for (; offset + kStride <= bytes; offset += kStride) {
    const auto load = [&](Lanes<Wide, N>& to, const std::byte* source, size_t vector) {
      Format::template load<N>(to, reinterpret_cast<const Stored*>(source + offset) + vector * N);
    };
    Lanes<Wide, N> totals[kVectors], next;
#pragma GCC unroll 4
    for (size_t i = 0; i < kVectors; ++i) load(totals[i], sources[0], i);
    for (const std::byte* source : sources.subspan(1)) {
#pragma GCC unroll 4
      for (size_t i = 0; i < kVectors; ++i) {
        load(next, source, i);
        combine<kReduction>(totals[i], next);
      }
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < kVectors; ++i) {
      if constexpr (kReduction == Reduction::kAverage) totals[i] /= static_cast<Wide>(sources.size());
      Format::template store<N>(reinterpret_cast<Stored*>(output + offset) + i * N, totals[i]);
    }
  }
  return offset;
}

template <class Format, Reduction kReduction, size_t kVectorBytes = 16>
[[gnu::flatten]] void reduce_portably(std::byte* output, Sources sources, size_t bytes) {
  constexpr size_t kLanes = kVectorBytes / sizeof(typename Format::Wide);
  const size_t done = reduce_from<Format, kReduction, kLanes, 4>(0, output, sources, bytes);
  reduce_from<Format, kReduction, 1, 1>(done, output, sources, bytes);
}

#ifdef __x86_64__
struct HardwareFloat16 : Float16 {
  template <size_t N>
  ANYPU_AVX2 static void load(Lanes<Wide, N>& to, const Stored* from) {
    if constexpr (N == 8) {
      to = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    } else {
      Float16::load<N>(to, from);
    }
  }
  template <size_t N>
  ANYPU_AVX2 static void store(Stored* to, const Lanes<Wide, N>& from) {
    if constexpr (N == 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(from, _MM_FROUND_TO_NEAREST_INT));
    } else {
      Float16::store<N>(to, from);
    }
  }
};

template <class Format, Reduction kReduction>
[[gnu::flatten]] ANYPU_AVX2 void reduce_with_avx2(std::byte* output, Sources sources, size_t bytes) {
  using Best = std::conditional_t<std::is_same_v<Format, Float16>, HardwareFloat16, Format>;
  reduce_portably<Best, kReduction, 32>(output, sources, bytes);
}
#endif

template <class Format, Reduction kReduction>
ReduceKernel best_kernel() {
#ifdef __x86_64__
  if (instruction_set() >= InstructionSet::kAvx2) return reduce_with_avx2<Format, kReduction>;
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
  // Only the order depends on the sign, and unsigned arithmetic wraps.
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
