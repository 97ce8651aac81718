#include "collectives/reduce.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include <gmock/gmock.h>

#include "base/float16.h"
#include "base/instruction_set.h"
#include "collectives/copy.h"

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

TEST(Reduce, EveryInstructionSetGivesTheSameBits) {
  std::minstd_rand random(1);
  std::array<std::vector<uint16_t>, 3> rows;
  std::vector<const std::byte*> sources;
  for (auto& row : rows) {
    // Without the top bit of the exponent, no value is a NaN, whose payload is free.
    std::generate_n(std::back_inserter(row), 4 * 331, [&] { return random() & 0xbfff; });
    sources.push_back(reinterpret_cast<const std::byte*>(row.data()));
  }
  const auto with = [&](InstructionSet set, DataType type, Reduction reduction) {
    use_instruction_set(set);
    std::vector<std::byte> reduced(2 * rows[0].size()), copied(reduced.size());
    find_reduce_kernel(type, reduction)(reduced.data(), sources, reduced.size());
    copy_kernel(SIZE_MAX)(copied.data(), reduced.data(), reduced.size());
    return copied;
  };
  using enum Reduction;
  for (const DataType type :
       {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32, DataType::kInt16}) {
    for (const Reduction reduction : {kSum, kProduct, kMin, kMax}) {
      const auto expected = with(InstructionSet::kPortable, type, reduction);
      for (const InstructionSet set : available_instruction_sets())
        EXPECT_EQ(with(set, type, reduction), expected) << name_of(type) << name_of(reduction);
    }
  }
}

}  // namespace
}  // namespace anypu::collectives
