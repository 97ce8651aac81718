#include "numerics/ordered_product.h"

#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "numerics/instruction_set.h"

namespace anypu::numerics {
namespace {

TEST(OrderedProduct, BlocksFollowTheDefinitionAndAgreeWithFloat64) {
  if (available_instruction_sets().back() != InstructionSet::kAvx512) GTEST_SKIP() << "it needs AVX-512";
  std::mt19937 random(0);
  const auto up_to = [&](int64_t most) { return static_cast<int64_t>(1 + random() % most); };
  const auto values = [&](int64_t count) {
    std::vector<float> made(count);
    for (float& value : made) value = std::normal_distribution<float>()(random);
    return made;
  };
  const auto either_way = [&](const std::vector<float>& data, int64_t rows, int64_t columns) {
    return up_to(2) == 1 ? StridedMatrix{data.data(), columns, 1} : StridedMatrix{data.data(), 1, rows};
  };
  for (int round = 0; round < 40; ++round) {
    const int64_t rows = up_to(110), columns = up_to(round % 4 == 0 ? 600 : 70),
                  depth = up_to(round % 4 == 1 ? 600 : 30);
    const std::vector<float> left = values(rows * depth), right = values(depth * columns),
                             bias = values(columns);
    std::vector<float> result = values(rows * columns);
    const OrderedProduct product{either_way(left, rows, depth),
                                 either_way(right, depth, columns),
                                 up_to(2) == 1 ? bias.data() : nullptr,
                                 result.data(),
                                 rows,
                                 columns,
                                 depth,
                                 up_to(std::min(depth, OrderedProduct::kLongestRun))};
    const auto threads = static_cast<int>(up_to(7));
    for (int64_t block = 0; block < product.block_count(threads); ++block) product.compute(block, threads);

    for (int64_t index = 0; index < rows * columns; ++index) {
      const int64_t i = index / columns, j = index % columns;
      double exact = product.bias != nullptr ? bias[j] : 0;
      for (int64_t k = 0; k < depth; ++k) {
        exact += double{left[i * product.left.row_stride + k * product.left.column_stride]} *
                 right[k * product.right.row_stride + j * product.right.column_stride];
      }
      ASSERT_EQ(result[index], product.element(i, j)) << "round " << round;
      ASSERT_NEAR(result[index], exact, 1e-3) << "round " << round;
    }
  }
}

}  // namespace
}  // namespace anypu::numerics
