#include "base/float16.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include <gmock/gmock.h>

#include "base/instruction_set.h"

namespace anypu {
namespace {

// Converts in a loop, as kernels do, with each instruction set.
template <auto kWiden, auto kNarrow>
void check_every_value_and_tie(int fraction_bits, int bias) {
  const auto defined = [=](int bits) {
    const int exponent = bits >> fraction_bits, fraction = bits % (1 << fraction_bits);
    return std::ldexp(exponent > 0 ? (1 << fraction_bits) + fraction : fraction,
                      std::max(exponent, 1) - bias - fraction_bits);
  };
  const int infinity = (2 * bias + 1) << fraction_bits;
  std::vector<float> inputs;
  std::vector<uint16_t> expected;
  const auto add = [&](float input, int bits) { inputs.push_back(input), expected.push_back(bits); };
  for (int bits = 0; bits < infinity; ++bits) {
    ASSERT_EQ(kWiden(bits | 0x8000), -defined(bits));
    const auto tie = static_cast<float>((defined(bits) + defined(bits + 1)) / 2);
    add(std::nextafter(tie, 0.F), bits);
    add(tie, bits + bits % 2);
    add(-std::nextafter(tie, INFINITY), (bits + 1) | 0x8000);
  }
  add(std::numeric_limits<float>::max(), infinity);
  add(-INFINITY, infinity | 0x8000);
  for (const InstructionSet set : available_instruction_sets()) {
    use_instruction_set(set);
    std::vector<uint16_t> actual(inputs.size());
    run_vectorized([&] { std::ranges::transform(inputs, actual.begin(), kNarrow); });
    EXPECT_TRUE(actual == expected) << static_cast<int>(set);
  }
  EXPECT_TRUE(std::isinf(kWiden(infinity)));
  for (const uint32_t nan : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xffffffffU})
    EXPECT_TRUE(std::isnan(kWiden(kNarrow(from_bits(nan)))));
}

TEST(Float16, EveryValueAndEveryTieConvertsAsDefined) {
  check_every_value_and_tie<from_float16, to_float16>(10, 15);
}

TEST(BFloat16, EveryValueAndEveryTieConvertsAsDefined) {
  check_every_value_and_tie<from_bfloat16, to_bfloat16>(7, 127);
}

}  // namespace
}  // namespace anypu
