#include "hifloat8/core/gpu_source.h"

#include <functional>

namespace anypu::hifloat8::core {
namespace {

// Ties-away rounding looks at a float32's sign, its exponent and four bits of its mantissa, and no further.
constexpr int kIndexBits = 13;

constexpr const char* kGpuEncodeOne = R"(
__device__ inline unsigned widen(unsigned bits) {
  if (sizeof(From) == 4) return bits;
  if (!kFloat16) return bits << 16;
  const unsigned rest = (bits & 0x7fff) << 13;
  // Multiplying by 2^112 moves the exponent, and makes subnormals normal.
  const unsigned finite = __float_as_uint(__uint_as_float(rest) * __uint_as_float(0x77800000));
  return (bits & 0x8000) << 16 | (rest >= 0x0f800000 ? rest | 0x70000000 : finite);
}

// Where the hybrid rule differs from ties away, gives a value that needs no more rounding.
__device__ inline unsigned round_hybrid(unsigned wide, unsigned bits) {
  const int exponent = int(wide >> 23 & 0xff) - 127;
  const int distance = exponent < 0 ? -exponent : exponent;
  if (distance <= 3 || exponent < -23 || exponent > 15) return wide;
  const int dropped = 21 + (distance > 7) + (exponent < -15);
  const unsigned rest = ((wide & 0x7fffff) | 0x800000) << (32 - dropped - (exponent == -23));
  const bool up = sizeof(From) == 4 ? rest >> 18 >= (bits & 0x3fff) : rest >> 30 >= (bits & 1) * 2 + 1;
  return exponent == -23 && !up ? 0 : ((wide >> dropped) + up) << dropped;
}

__device__ inline To convert(From bits, const unsigned* table) {
  const unsigned wide = kHybrid ? round_hybrid(widen(bits), bits) : widen(bits);
  // A NaN must not lose its last set bit.
  return reinterpret_cast<const unsigned char*>(table)[wide >> 19 | (wide << 1 > 0xff000000)];
}
)";

constexpr const char* kGpuDecodeOne = R"(
__device__ inline To convert(From code, const unsigned* table) { return To(table[code]); }
)";

constexpr const char* kGpuLoop = R"(
// Neighbouring threads move neighbouring 16 bytes of the wider side.
constexpr int kGroup = 16 / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));
template <typename Element>
struct alignas(kGroup * sizeof(Element)) Group { Element elements[kGroup]; };

extern "C" __global__ void run(const From* __restrict__ from, To* __restrict__ to, long long count) {
  __shared__ unsigned table[sizeof(kTable) / 4];
  for (unsigned i = threadIdx.x; i < sizeof(kTable) / 4; i += blockDim.x) table[i] = kTable[i];
  __syncthreads();

  const long long first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  const bool aligned = (unsigned long long)from % sizeof(Group<From>) == 0 &&
                       (unsigned long long)to % sizeof(Group<To>) == 0;
  const long long groups = aligned ? count / kGroup : 0;
#pragma unroll 4
  for (long long i = first; i < groups; i += step) {
    const Group<From> in = reinterpret_cast<const Group<From>*>(from)[i];
    Group<To> out;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) out.elements[k] = convert(in.elements[k], table);
    reinterpret_cast<Group<To>*>(to)[i] = out;
  }
  for (long long i = groups * kGroup + first; i < count; i += step) to[i] = convert(from[i], table);
}
)";

std::string gpu_type(const char* name, size_t bytes) {
  return std::string("using ") + name + " = unsigned " +
         (bytes == 4   ? "int"
          : bytes == 2 ? "short"
                       : "char") +
         ";\n";
}

std::string gpu_flag(const char* name, bool value) {
  return std::string("constexpr bool ") + name + (value ? " = true;\n" : " = false;\n");
}

std::string gpu_table(uint32_t words, const std::function<uint32_t(uint32_t)>& word_at) {
  std::string text = "__device__ const unsigned kTable[] = {";
  for (uint32_t index = 0; index < words; ++index) text += std::to_string(word_at(index)) + "u,";
  return text + "};\n";
}

}  // namespace

std::string gpu_encoder_source(Encoding encoding) {
  const auto four_codes = [&](uint32_t word) {
    uint32_t codes = 0;
    for (uint32_t byte = 0; byte < 4; ++byte) {
      const uint32_t code =
          encode_one((4 * word + byte) << (32 - kIndexBits), {.saturate = encoding.saturate});
      codes |= code << 8 * byte;
    }
    return codes;
  };
  return gpu_type("From", size_of(encoding.source)) + gpu_type("To", 1) +
         gpu_flag("kFloat16", encoding.source == Format::kFloat16) + gpu_flag("kHybrid", encoding.hybrid) +
         gpu_table((1 << kIndexBits) / 4, four_codes) + kGpuEncodeOne + kGpuLoop;
}

std::string gpu_decoder_source(Format format) {
  return gpu_type("From", 1) + gpu_type("To", size_of(format)) +
         gpu_table(256, [&](uint32_t code) { return decode_one(code, format); }) + kGpuDecodeOne + kGpuLoop;
}

}  // namespace anypu::hifloat8::core
