// The vector codec, written once. It is included for each instruction set, after that set's primitives:
// Native, kWidth, lookup, narrow_*, interleave_* and load_float16. It works on one byte for each element.

using I8 = int8_t __attribute__((vector_size(kWidth)));
using U8 = uint8_t __attribute__((vector_size(kWidth)));
using U16 = uint16_t __attribute__((vector_size(kWidth)));
using I32 = int32_t __attribute__((vector_size(kWidth)));
using U32 = uint32_t __attribute__((vector_size(kWidth)));

template <typename Vector>
ANYPU_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, kWidth);
  return vector;
}

ANYPU_INLINE void store(void* to, Native vector) { std::memcpy(to, &vector, kWidth); }

// An index with its top bit set gives 0.
ANYPU_INLINE I8 look_up(const uint8_t* sixteen, I8 index) { return I8(lookup(sixteen, Native(index))); }

// Rounds two vectors of bfloat16 values, ties away.
ANYPU_INLINE Native encode_bfloat16(U16 first, U16 second, bool saturate) {
  const U8 high = U8(narrow_words(Native(first >> 8), Native(second >> 8)));
  const I8 low = I8(narrow_words(Native(first & 0xff), Native(second & 0xff)));
  U8 biased = high + high - U8(low < 0);
  const I8 nan = (biased == 255) & ((low & 0x7f) != 0);
  biased = biased < 103 ? 103 : biased;
  biased = biased > 143 ? 143 : biased;

  const I8 source = I8(biased - 127);
  const I8 half = source < -15 ? 64 : look_up(kHalfStep.data(), source < 0 ? -source : source);
  const I8 fraction = I8(U8(low & 0x7f) + U8(half));
  const I8 carry = fraction < 0;
  const I8 exponent = source - carry;
  const I8 distance = exponent < 0 ? -exponent : exponent;
  const I8 top_bits = I8(U16(fraction) >> 4) & 7 & ~carry;

  I8 code = exponent < 0 ? look_up(kNegativePowers.data(), distance) : look_up(kPowers.data(), distance);
  code |= distance > 3 ? look_up(kShortMantissas.data(), top_bits | (distance & 8)) : top_bits;
  const I8 overflow = saturate ? I8{} + int8_t{kLargestCode} : I8{} + int8_t{kInfinityCode};
  code = ((exponent > 15) | (code == static_cast<int8_t>(kInfinityCode))) != 0 ? overflow : code;
  code = exponent < -15 ? (exponent < -22 ? 1 : exponent + 23) : code;
  code = (code | I8(high & 0x80)) & (source > -24);
  return Native(nan != 0 ? (saturate ? I8{} : I8{} + INT8_MIN) : code);
}

// Rounds float32 values where the hybrid rule differs from ties away, to values that need no more rounding.
template <int kComparedBits>
ANYPU_INLINE U32 round_hybrid(U32 bits, U32 threshold) {
  const I32 exponent = I32(bits >> 23 & 0xff) - 127;
  const I32 distance = exponent < 0 ? -exponent : exponent;
  const I32 below_least = exponent == -23;
  const U32 dropped = U32(21 - (distance > 7) - (exponent < -15));
  const U32 significand = (bits & 0x7fffff) | 0x800000;
  const U32 compared = significand << (32 - dropped + U32(below_least)) >> (32 - kComparedBits);
  const I32 down = I32(compared) < I32(threshold);
  const U32 rounded = ((bits >> dropped) + 1 + U32(down)) << dropped & ~U32(below_least & down);
  return ((distance > 3) & (exponent > -24) & (exponent < 16)) != 0 ? rounded : bits;
}

// A quarter of a block, as bfloat16 values in 32-bit lanes.
template <Format kSource, bool kHybrid>
ANYPU_INLINE Native load_quarter(const char* from) {
  U32 bits;
  if constexpr (kSource == Format::kFloat32) {
    bits = load<U32>(from);
    if constexpr (kHybrid) bits = round_hybrid<14>(bits, bits & 0x3fff);
  } else {
    const U32 source = U32(load_words(from));
    bits = kSource == Format::kFloat16 ? U32(load_float16(from)) : source << 16;
    if constexpr (kHybrid) bits = round_hybrid<2>(bits, (source & 1) * 2 + 1);
  }
  // The lower half leaves a trace in the last bit, or some NaNs would turn into infinity.
  return Native((bits | ((bits & 0xffff) + 0xffff)) >> 16);
}

template <Format kSource, bool kHybrid>
ANYPU_INLINE U16 load_half(const char* from) {
  if constexpr (kSource == Format::kBFloat16 && !kHybrid) return load<U16>(from);
  return U16(narrow_dwords(load_quarter<kSource, kHybrid>(from),
                           load_quarter<kSource, kHybrid>(from + kWidth / 4 * size_of(kSource))));
}

template <Format kSource, bool kHybrid>
ANYPU_TARGET size_t encode_blocks(const char* values, uint8_t* codes, size_t count, bool saturate) {
  size_t done = 0;
  for (; done + kWidth <= count; done += kWidth) {
    const char* from = values + done * size_of(kSource);
    store(codes + done,
          encode_bfloat16(load_half<kSource, kHybrid>(from),
                          load_half<kSource, kHybrid>(from + kWidth / 2 * size_of(kSource)), saturate));
  }
  return done;
}

template <bool kHybrid>
size_t encode_from(const char* values, uint8_t* codes, size_t count, Encoding encoding) {
  const auto blocks = encoding.source == Format::kFloat32   ? encode_blocks<Format::kFloat32, kHybrid>
                      : encoding.source == Format::kFloat16 ? encode_blocks<Format::kFloat16, kHybrid>
                                                            : encode_blocks<Format::kBFloat16, kHybrid>;
  return blocks(values, codes, count, encoding.saturate);
}

ANYPU_INLINE void store_as_float32(char* to, Native words) {
  store(to, interleave_words<false>(Native{}, words));
  store(to + kWidth, interleave_words<true>(Native{}, words));
}

ANYPU_TARGET size_t decode_blocks(const uint8_t* codes, char* values, size_t count, Format format,
                                  const DecodeTable& table) {
  const I8 nan_low = I8{} + static_cast<int8_t>(table.low[kNanCode]);
  const I8 nan_high = I8{} + static_cast<int8_t>(table.high[kNanCode]);
  size_t done = 0;
  for (; done + kWidth <= count; done += kWidth) {
    const I8 code = load<I8>(codes + done);
    const I8 nan = code == INT8_MIN;
    I8 low = nan & nan_low;
    I8 high = nan != 0 ? nan_high : code & INT8_MIN;
#pragma GCC unroll 8
    for (uint8_t row = 0; row < 128; row += 16) {
      // The sum passes 127 for every code outside this row of the table.
      const I8 index = I8(((U8(code) & 0x7f) ^ row) + 0x70);
      low |= look_up(&table.low[row], index);
      high |= look_up(&table.high[row], index);
    }
    const Native first = interleave_bytes<false>(Native(low), Native(high));
    const Native second = interleave_bytes<true>(Native(low), Native(high));
    char* to = values + done * size_of(format);
    if (format == Format::kFloat32) {
      store_as_float32(to, first);
      store_as_float32(to + 2 * kWidth, second);
    } else {
      store(to, first);
      store(to + kWidth, second);
    }
  }
  return done;
}
