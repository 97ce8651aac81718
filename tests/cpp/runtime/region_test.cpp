#include "runtime/sanitizer/region.h"

#include <array>
#include <bitset>
#include <random>

#include <gtest/gtest.h>

namespace anypu::runtime {
namespace {

using Bytes = std::bitset<2048>;
std::array<char, 2048> arena;

// A random strided view, and its bytes by brute force.
std::pair<Region, Bytes> random_view(std::mt19937& random) {
  const size_t item = 1U << (random() % 3);
  std::vector<int64_t> sizes(random() % 4);
  std::vector<int64_t> strides(sizes.size());
  std::vector<size_t> starts{random() % 64};
  const char* first = &arena[starts[0]];
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    sizes[dim] = static_cast<int64_t>(random() % 5);
    strides[dim] = static_cast<int64_t>(random() % 13);
    std::vector<size_t> repeated;
    for (int64_t index = 0; index < sizes[dim]; ++index) {
      for (const size_t start : starts) repeated.push_back(start + index * strides[dim] * item);
    }
    starts = repeated;
  }
  Bytes bytes;
  for (const size_t start : starts) bytes |= Bytes((1U << item) - 1) << start;
  return {Region(first, item, sizes, strides), bytes};
}

TEST(RegionTest, AgreesWithBruteForce) {
  std::mt19937 random(3);
  for (int round = 0; round < 50000; ++round) {
    const auto [a, a_bytes] = random_view(random);
    const auto [b, b_bytes] = random_view(random);
    ASSERT_EQ(a.overlaps(b), (a_bytes & b_bytes).any());
    ASSERT_TRUE(!a.covers(b) || (b_bytes & ~a_bytes).none());
    Bytes visited;
    a.for_each_run([&](const char* first, size_t count) {
      for (size_t i = 0; i < count; ++i) visited.set(first - arena.data() + i);
    });
    ASSERT_EQ(visited, a_bytes);
  }
}

}  // namespace
}  // namespace anypu::runtime
