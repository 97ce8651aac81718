// The vector codec, written once. It is included for each instruction set, after that set's primitives:
// Native, kWidth, lookup, narrow_*, interleave_* and load_float16. It works on one byte for each element.

using I8 = int8_t __attribute__((vector_size(kWidth)));
using U8 = uint8_t __attribute__((vector_size(kWidth)));
using U16 = uint16_t __attribute__((vector_size(kWidth)));
using I16 = int16_t __attribute__((vector_size(kWidth)));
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

// Rounds two vectors of bfloat16 values. `down` is all ones where the hybrid rule truncates.
template <bool kHybrid>
ANYPU_INLINE Native encode_bfloat16(U16 first, U16 second, I8 down, bool saturate) {
  const U8 high = U8(narrow_words(Native(first >> 8), Native(second >> 8)));
  const I8 low = I8(narrow_words(Native(first & 0xff), Native(second & 0xff)));
  U8 biased = high + high - U8(low < 0);
  const I8 nan = (biased == 255) & ((low & 0x7f) != 0);
  biased = biased < 103 ? 103 : biased;
  biased = biased > 143 ? 143 : biased;

  const I8 source = I8(biased - 127);
  const I8 source_distance = source < 0 ? -source : source;
  U8 added = U8(source < -15 ? 64 : look_up(kHalfStep.data(), source_distance));
  if constexpr (kHybrid) added = source_distance > 3 ? (added + added) & ~U8(down) : added;
  const I8 fraction = I8(U8(low & 0x7f) + added);
  const I8 carry = fraction < 0;
  const I8 exponent = source - carry;
  const I8 distance = exponent < 0 ? -exponent : exponent;
  const I8 top_bits = I8(U16(fraction) >> 4) & 7 & ~carry;

  I8 code = exponent < 0 ? look_up(kNegativePowers.data(), distance) : look_up(kPowers.data(), distance);
  code |= distance > 3 ? look_up(kShortMantissas.data(), top_bits | (distance & 8)) : top_bits;
  const I8 overflow = saturate ? I8{} + int8_t{kLargestCode} : I8{} + int8_t{kInfinityCode};
  code = ((exponent > 15) | (code == static_cast<int8_t>(kInfinityCode))) != 0 ? overflow : code;
  code = exponent < -15 ? (exponent < -22 ? 1 : exponent + 23) : code;
  code = (code | I8(high & 0x80)) & (source + down > -24);
  return Native(nan != 0 ? (saturate ? I8{} : I8{} + INT8_MIN) : code);
}

// Half of a block.
struct Words {
  U16 bfloat16;
  // For the hybrid rule: the mantissa's first 16 bits, and what the bits that are dropped must reach.
  U16 mantissa;
  U16 threshold;
};

ANYPU_INLINE U16 low_words(U32 first, U32 second) {
  return U16(narrow_dwords(Native(first & 0xffff), Native(second & 0xffff)));
}

// The lower half leaves a trace in the last bit, or some NaNs would turn into infinity.
ANYPU_INLINE Native as_bfloat16(U32 bits) { return Native((bits | ((bits & 0xffff) + 0xffff)) >> 16); }

template <Format kSource>
ANYPU_INLINE Words load_half(const char* from) {
  const U16 raw = load<U16>(from);
  const U16 by_last_bit = raw << 15 | 0x4000;
  if constexpr (kSource == Format::kBFloat16) return {raw, raw << 9, by_last_bit};
  const bool widens = kSource == Format::kFloat16;
  const U32 first = widens ? U32(load_float16(from)) : load<U32>(from);
  const U32 second = widens ? U32(load_float16(from + kWidth / 2)) : load<U32>(from + kWidth);
  return {U16(narrow_dwords(as_bfloat16(first), as_bfloat16(second))), low_words(first >> 7, second >> 7),
          widens ? by_last_bit : low_words(first, second) << 2};
}

// 255 where the hybrid rule truncates. The format keeps two, one or none of the mantissa's bits, and for
// exponent -23 not even the leading one.
ANYPU_INLINE Native rounds_down(const Words& words) {
  const I16 exponent = I16(words.bfloat16 >> 7 & 0xff) - 127;
  U16 dropped = exponent < -22 ? words.mantissa >> 1 | 0x8000 : words.mantissa;
  dropped = exponent >= -15 ? dropped + dropped : dropped;
  dropped = U16(exponent + 7) <= 14 ? dropped + dropped : dropped;
  return Native(dropped < words.threshold ? U16{} + 255 : U16{});
}

template <Format kSource, bool kHybrid>
ANYPU_TARGET size_t encode_blocks(const char* values, uint8_t* codes, size_t count, bool saturate) {
  size_t done = 0;
  for (; done + kWidth <= count; done += kWidth) {
    const char* from = values + done * size_of(kSource);
    const Words first = load_half<kSource>(from);
    const Words second = load_half<kSource>(from + kWidth / 2 * size_of(kSource));
    const I8 down = kHybrid ? I8(narrow_words(rounds_down(first), rounds_down(second))) : I8{};
    store(codes + done, encode_bfloat16<kHybrid>(first.bfloat16, second.bfloat16, down, saturate));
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
