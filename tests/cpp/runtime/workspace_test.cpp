#include "runtime/memory/workspace.h"

#include <cstring>
#include <random>

#include <gmock/gmock.h>

namespace anypu::runtime {
namespace {

TEST(Workspace, KeepsWhatIsLiveThroughRandomUseAndTrims) {
  constexpr size_t kCapacity = 1U << 20;
  Workspace workspace(kCapacity);
  std::mt19937 random(0);
  std::vector<std::pair<char*, std::string>> live;
  for (int step = 0; step < 3000; ++step) {
    const std::string text(1 + random() % 90000, static_cast<char>(1 + step % 100));
    if (auto* memory = static_cast<char*>(workspace.allocate(text.size()))) {
      ASSERT_TRUE(workspace.owns(memory + text.size() - 1));
      text.copy(memory, text.size());
      live.emplace_back(memory, text);
    }
    if (step % 7 == 0) workspace.trim();
    while (!live.empty() && random() % 3 == 0) {
      const auto chosen = live.begin() + static_cast<ptrdiff_t>(random() % live.size());
      ASSERT_EQ(std::string_view(chosen->first, chosen->second.size()), chosen->second);
      workspace.free(chosen->first);
      live.erase(chosen);
    }
  }
  for (const auto& [memory, text] : live) workspace.free(memory);
  EXPECT_EQ(workspace.allocate(kCapacity + 1), nullptr);
  EXPECT_NE(workspace.allocate(kCapacity), nullptr);
}

}  // namespace
}  // namespace anypu::runtime
