#include <cstring>
#include <random>

#include "base/error.h"
#include "fixture.h"
#include "runtime/memory/pinned_allocator.h"

namespace anypu::runtime {
namespace {

struct AllocatorTest : DeviceTest {
  // The address that an allocation would get now.
  void* probe(size_t bytes, const Stream& stream) {
    Block* block = allocator.allocate(bytes, stream);
    void* address = block->address;
    allocator.free(block);
    return address;
  }

  CachingAllocator& allocator = device.allocator();
};

TEST_F(AllocatorTest, UsesTheVendorsSizes) {
  const std::vector<std::array<size_t, 3>> cases{{1, 512, 2 * kMebibyte},
                                                 {480, 512, 2 * kMebibyte},
                                                 {512, 1024, 2 * kMebibyte},
                                                 {kMebibyte, kMebibyte + 512, 20 * kMebibyte},
                                                 {10 * kMebibyte, 10 * kMebibyte + 512, 12 * kMebibyte},
                                                 {11 * kMebibyte, 12 * kMebibyte, 12 * kMebibyte}};
  for (const auto& [request, allocated, reserved] : cases) {
    Block* block = allocator.allocate(request, main);
    EXPECT_EQ(allocator.stats().requested_bytes[0].current, request);
    EXPECT_EQ(allocator.stats().allocated_bytes[0].current, allocated);
    EXPECT_EQ(allocator.stats().reserved_bytes[0].current, reserved);
    allocator.free(block);
    allocator.empty_cache();
  }
}

TEST_F(AllocatorTest, ReusesAtOnceOnTheSameStreamOnly) {
  const Gate gate(main);
  void* address = probe(1000, main);
  EXPECT_EQ(probe(1000, main), address);
  EXPECT_NE(probe(1000, side), address);
}

TEST_F(AllocatorTest, RecordStreamDelaysReuseUntilThatStreamHasPassed) {
  Gate gate(side);
  Block* block = allocator.allocate(1000, main);
  void* address = block->address;
  allocator.record_stream(block, side);
  allocator.free(block);
  EXPECT_NE(probe(1000, main), address);
  EXPECT_EQ(allocator.stats().active[0].current, 1);
  EXPECT_EQ(allocator.stats().allocation[0].current, 0);
  gate.open();
  side.synchronize();
  EXPECT_EQ(probe(1000, main), address);
}

TEST_F(AllocatorTest, EraseStreamUndoesRecordStream) {
  const Gate gate(side);
  Block* block = allocator.allocate(1000, main);
  void* address = block->address;
  allocator.record_stream(block, side);
  allocator.erase_stream(block, side);
  allocator.free(block);
  EXPECT_EQ(probe(1000, main), address);
}

TEST_F(AllocatorTest, ReleasesItsCacheBeforeItGivesUp) {
  probe(40 * kMebibyte, side);
  Block* held = allocator.allocate(40 * kMebibyte, main);
  EXPECT_EQ(allocator.stats().num_alloc_retries, 1);
  EXPECT_THAT([&] { allocator.allocate(40 * kMebibyte, main); },
              testing::ThrowsMessage<OutOfMemory>(testing::StartsWith(
                  "NPU out of memory. Tried to allocate 42.00 MiB (NPU 0; 64.00 MiB total capacity; ")));
  EXPECT_EQ(allocator.stats().num_ooms, 1);
  allocator.free(held);
  EXPECT_NE(probe(60 * kMebibyte, main), nullptr);
}

TEST_F(AllocatorTest, ObeysTheFraction) {
  allocator.set_fraction(0.25);
  EXPECT_THAT([&] { probe(17 * kMebibyte, main); },
              testing::ThrowsMessage<OutOfMemory>(testing::HasSubstr("16.00 MiB allowed")));
  EXPECT_THROW(allocator.set_fraction(1.5), std::invalid_argument);
}

TEST_F(AllocatorTest, EmptyCacheWaitsForWorkOnFreedMemory) {
  bool written = false;
  submit(main, [&written, address = probe(kMebibyte, main)] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::memset(address, 1, kMebibyte);
    written = true;
  });
  allocator.empty_cache();
  EXPECT_TRUE(written);
  EXPECT_EQ(allocator.stats().reserved_bytes[0].current, 0);
}

TEST_F(AllocatorTest, RandomUseNeverOverlapsAndMergesBack) {
  std::mt19937 random(1);
  std::map<char*, Block*> live;
  int64_t live_bytes = 0;
  for (int step = 0; step < 20000; ++step) {
    if (live.size() < 10 + random() % 10) {
      Block* block = allocator.allocate(1 + random() % (1U << (random() % 22)), step % 7 == 0 ? side : main);
      const auto entry = live.emplace(block->address, block).first;
      ASSERT_EQ(entry->second, block);
      ASSERT_TRUE(std::next(entry) == live.end() || block->address + block->size <= std::next(entry)->first);
      ASSERT_TRUE(entry == live.begin() ||
                  std::prev(entry)->first + std::prev(entry)->second->size <= block->address);
      if (step % 5 == 0) allocator.record_stream(block, side);
      live_bytes += block->size;
    } else {
      const auto entry = std::next(live.begin(), random() % live.size());
      live_bytes -= entry->second->size;
      allocator.free(entry->second);
      live.erase(entry);
    }
    ASSERT_EQ(allocator.stats().allocated_bytes[0].current, live_bytes);
    if (step % 500 != 0) continue;
    allocator.empty_cache();
    const MemoryStats stats = allocator.stats();
    ASSERT_EQ(stats.reserved_bytes[0].current, live_bytes + stats.inactive_split_bytes[0].current);
  }
  for (const auto& [address, block] : live) allocator.free(block);
  allocator.empty_cache();
  EXPECT_EQ(allocator.stats().segment[0].current, 0);
  EXPECT_EQ(allocator.stats().inactive_split[0].current, 0);
}

TEST_F(AllocatorTest, PinnedMemoryOutlastsItsTransfers) {
  PinnedAllocator pinned(memory);
  Gate gate(main);
  auto* address = static_cast<char*>(pinned.allocate(5000));
  EXPECT_EQ(pinned.block_of(address + 4999), address);
  EXPECT_FALSE(pinned.record_transfer(&gate, main));
  EXPECT_TRUE(pinned.record_transfer(address + 100, main));
  pinned.free(address);
  pinned.empty_cache();
  EXPECT_NE(pinned.allocate(5000), address);
  gate.open();
  main.synchronize();
  EXPECT_EQ(pinned.allocate(5000), address);
  EXPECT_EQ(pinned.stats().allocations.current, 2);
}

}  // namespace
}  // namespace anypu::runtime
