#include "collectives/reduce.h"

#include <cmath>
#include <limits>
#include <vector>

#include <gmock/gmock.h>

#include "base/float16.h"

namespace anypu::collectives {
namespace {

// Long enough for the vector loop and its remainder, which must agree.
template <class T>
T reduce_values(DataType type, Reduction reduction, const std::vector<T>& values) {
  constexpr size_t kLength = 131;
  std::vector<std::vector<T>> rows;
  std::vector<const std::byte*> sources;
  sources.reserve(values.size());
  for (const T value : values) {
    sources.push_back(reinterpret_cast<const std::byte*>(rows.emplace_back(kLength, value).data()));
  }
  std::vector<T> output(kLength);
  find_reduce_kernel(type, reduction)(reinterpret_cast<std::byte*>(output.data()), sources,
                                      kLength * sizeof(T));
  EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(&output.front(), 1)),
                                 std::as_bytes(std::span(&output.back(), 1))));
  return output[0];
}

TEST(Reduce, HalfTypesAccumulateInFloat32) {
  const auto to_bfloat16 = [](float exact) {
    return static_cast<uint16_t>(std::bit_cast<uint32_t>(exact) >> 16);
  };
  const uint16_t large = to_float16(30000), one = to_bfloat16(1);
  EXPECT_EQ(reduce_values<uint16_t>(DataType::kFloat16, Reduction::kAverage, {large, large, large}), large);
  EXPECT_EQ(reduce_values<uint16_t>(DataType::kBFloat16, Reduction::kSum, {to_bfloat16(256), one, one}),
            to_bfloat16(258));
}

TEST(Reduce, MinAndMaxKeepNaNFromAnyRank) {
  for (const Reduction reduction : {Reduction::kMin, Reduction::kMax}) {
    for (size_t place = 0; place < 3; ++place) {
      std::vector<float> values{1, 2, 3};
      values[place] = std::numeric_limits<float>::quiet_NaN();
      EXPECT_TRUE(std::isnan(reduce_values(DataType::kFloat32, reduction, values)));
    }
  }
}

TEST(Reduce, IntegersWrapAndKeepTheirSign) {
  EXPECT_EQ(reduce_values<int32_t>(DataType::kInt32, Reduction::kSum, {INT32_MAX, 1}), INT32_MIN);
  EXPECT_EQ(reduce_values<uint16_t>(DataType::kUInt16, Reduction::kProduct, {65535, 65535}), 1);
  EXPECT_EQ(reduce_values<int8_t>(DataType::kInt8, Reduction::kMin, {1, -1}), -1);
  EXPECT_EQ(reduce_values<uint8_t>(DataType::kBool, Reduction::kSum, {1, 0, 1}), 1);
  EXPECT_EQ(find_reduce_kernel(DataType::kInt64, Reduction::kAverage), nullptr);
  EXPECT_EQ(find_reduce_kernel(DataType::kFloat32, Reduction::kXor), nullptr);
}

TEST(Float16, EveryValueAndEveryTieConvertsAsDefined) {
  const auto defined = [](int bits) {
    const int exponent = bits >> 10, fraction = bits & 0x3ff;
    return std::ldexp(static_cast<float>(exponent ? 1024 + fraction : fraction), std::max(exponent, 1) - 25);
  };
  for (int bits = 0; bits < 0x7c00; ++bits) {
    ASSERT_EQ(from_float16(bits | 0x8000), -defined(bits));
    const float tie = (defined(bits) + defined(bits + 1)) / 2;
    ASSERT_EQ(to_float16(std::nextafter(tie, 0.F)), bits);
    ASSERT_EQ(to_float16(tie), bits + bits % 2);
    ASSERT_EQ(to_float16(-std::nextafter(tie, 1e9F)), (bits + 1) | 0x8000);
  }
  EXPECT_TRUE(std::isinf(from_float16(to_float16(1e30F))));
  EXPECT_TRUE(std::isnan(from_float16(to_float16(std::numeric_limits<float>::quiet_NaN()))));
}

}  // namespace
}  // namespace anypu::collectives
