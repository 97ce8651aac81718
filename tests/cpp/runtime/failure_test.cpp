#include <array>
#include <random>

#include "fixture.h"

namespace anypu::runtime {
namespace {

class TouchingTask final : public Task {
 public:
  TouchingTask(std::vector<Touch> touches, std::function<void()> body)
      : touches_(std::move(touches)), body_(std::move(body)) {
    name = "step";
  }
  void run() override { body_(); }
  std::span<const Touch> touches() override { return touches_; }

 private:
  std::vector<Touch> touches_;
  std::function<void()> body_;
};

using FailureTest = DeviceTest;

// A model says which bytes of one block are spoiled, and so which tasks may run.
TEST_F(FailureTest, RunsExactlyTheTasksWhoseInputsAreSound) {
  constexpr size_t kBytes = 24;
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    Block* block = device.allocator().allocate(kBytes, main);
    const auto some_bytes = [&](bool writes) {
      const size_t first = random() % kBytes, count = 1 + random() % std::min<size_t>(6, kBytes - first);
      return Touch{
          block->allocation, block->address + first, block->address + first + count, !writes, writes, true};
    };
    std::array<bool, kBytes> spoiled{};
    const auto model_of = [&](const Touch& touch) {
      return std::span(spoiled).subspan(touch.begin - block->address, touch.end - touch.begin);
    };
    std::array<bool, 12> expected{}, ran{};
    bool failed = false;
    for (size_t step = 0; step < ran.size(); ++step) {
      const Touch input = some_bytes(false), output = some_bytes(true);
      const bool throws = random() % 6 == 0;
      expected[step] = std::ranges::count(model_of(input), true) == 0;
      std::ranges::fill(model_of(output), throws || !expected[step]);
      failed |= throws;
      main.queue().submit(std::make_unique<TouchingTask>(std::vector{input, output}, [&ran, step, throws] {
        ran[step] = true;
        if (throws) throw std::runtime_error("bad index");
      }));
    }
    device.allocator().free(block);
    if (failed) {
      EXPECT_THROW(device.synchronize(), DeviceFailure);
    }
    device.synchronize();
    EXPECT_EQ(ran, expected) << round;
    EXPECT_FALSE(any_memory_spoiled());
  }
}

TEST_F(FailureTest, ATaskThatStopsAtFailuresIsCancelledWithTheCause) {
  struct Collective final : Task {
    explicit Collective(std::string& outcome) : outcome(outcome) { stops_at_failure = true; }
    void run() override { outcome = "ran"; }
    void cancel(const std::string& why) override { outcome = why; }
    std::string& outcome;
  };
  std::string outcome;
  submit(main, [] { throw std::runtime_error("bad index"); }, "lookup");
  side.wait_stream(main);
  side.queue().submit(std::make_unique<Collective>(outcome));
  EXPECT_THROW(device.synchronize(), DeviceFailure);
  EXPECT_EQ(outcome, "lookup failed on the device: bad index");

  side.queue().submit(std::make_unique<Collective>(outcome));
  device.synchronize();
  EXPECT_EQ(outcome, "ran");
}

}  // namespace
}  // namespace anypu::runtime
