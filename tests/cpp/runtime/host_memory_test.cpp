#include "runtime/memory/host_memory.h"

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sys/wait.h>
#include <unistd.h>

#include <gmock/gmock.h>

namespace anypu::runtime {
namespace {

// Each test has a machine of its own, which only the processes that it starts share.
struct HostMemoryTest : testing::Test {
  static constexpr uint64_t kMiB = 1 << 20, kGiB = 1 << 30;

  HostMemoryTest() { std::ofstream{machine}; }
  ~HostMemoryTest() override { std::filesystem::remove(machine); }

  // Stops once it has mapped the first size and unmapped the second.
  pid_t start_rank(uint64_t kept, uint64_t given_back) const {
    const pid_t child = fork();
    if (child == 0) {
      HostMemory memory([] { return UINT64_MAX; }, machine);
      memory.map(kept, false);
      memory.unmap(memory.map(given_back, false));
      raise(SIGSTOP);
      _exit(0);
    }
    waitpid(child, nullptr, WUNTRACED);
    return child;
  }

  static void end_rank(pid_t child) {
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
  }

  const std::string machine = testing::TempDir() + "anypu-machine-" + std::to_string(getpid());
};

TEST_F(HostMemoryTest, CountsWhatItPromisedButNobodyTouched) {
  HostMemory memory([] { return 10 * kMiB; }, machine);
  void* first = memory.map(8 * kMiB, false);
  ASSERT_NE(first, nullptr);
  EXPECT_EQ(memory.map(4 * kMiB, false), nullptr);
  // Touched pages are already out of the machine's figure.
  std::memset(first, 1, 8 * kMiB);
  void* second = memory.map(4 * kMiB, false);
  ASSERT_NE(second, nullptr);
  memory.unmap(first);
  memory.unmap(second);
}

TEST_F(HostMemoryTest, CountsWhatOtherRanksWerePromisedWhileTheyLive) {
  const pid_t first = start_rank(4 * kGiB, 4 * kGiB), second = start_rank(4 * kGiB, kMiB);
  HostMemory memory([] { return 10 * kGiB; }, machine);
  const auto fits = [&](uint64_t bytes) {
    void* mapped = memory.map(bytes, false);
    if (mapped != nullptr) memory.unmap(mapped);
    return mapped != nullptr;
  };
  EXPECT_TRUE(fits(2 * kGiB));
  EXPECT_FALSE(fits(5 * kGiB));
  end_rank(first);
  EXPECT_TRUE(fits(5 * kGiB));
  EXPECT_FALSE(fits(9 * kGiB));
  end_rank(second);
  EXPECT_TRUE(fits(9 * kGiB));
}

}  // namespace
}  // namespace anypu::runtime
