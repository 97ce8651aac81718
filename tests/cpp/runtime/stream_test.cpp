#include <filesystem>
#include <numeric>
#include <set>

#include "base/interrupt.h"
#include "fixture.h"
#include "runtime/runtime.h"

namespace anypu::runtime {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;
using StreamTest = DeviceTest;

void fail_with(const Stream& stream, const char* name) {
  submit(stream, [] { throw std::runtime_error("bad value"); }, name);
}

TEST_F(StreamTest, RunsTasksInOrderPastItsCapacity) {
  std::vector<int> order;
  std::vector<int> expected(3 * HostQueue::kCapacity);
  std::iota(expected.begin(), expected.end(), 0);
  for (const int i : expected) {
    auto task = make_task([&order, i] { order.push_back(i); });
    if (i % 3 != 0 || !main.queue().run_if_idle(*task)) main.queue().submit(std::move(task));
  }
  main.synchronize();
  EXPECT_EQ(order, expected);
}

TEST_F(StreamTest, RunsBesideTheCallerAndOtherStreams) {
  Gate gate(main);
  bool ran = false;
  submit(side, [&] { ran = true; });
  side.synchronize();
  EXPECT_TRUE(ran);
  EXPECT_FALSE(main.query());
  EXPECT_FALSE(main.queue().run_if_idle(*make_task([] { FAIL(); })));
}

TEST_F(StreamTest, StartsItsThreadOnFirstUse) {
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  submit(main, [] {});
  const auto before = threads();
  side.synchronize();
  EXPECT_LE(threads(), before);
  submit(side, [] {});
  submit(side, [] {});
  EXPECT_EQ(threads(), before + 1);
}

TEST_F(StreamTest, SleepsWhenIdle) {
  const auto worker_cpu_time = [&] {
    timespec time{};
    submit(main, [&] { clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time); });
    main.synchronize();
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  };
  const auto before = worker_cpu_time();
  std::this_thread::sleep_for(300ms);
  EXPECT_LT(worker_cpu_time() - before, 30ms);
}

TEST_F(StreamTest, AFullQueueBlocksTheCaller) {
  Gate gate(main);
  std::atomic<uint64_t> accepted = 0;
  std::thread producer([&] {
    for (uint64_t i = 0; i < 2 * HostQueue::kCapacity; ++i, ++accepted) submit(main, [] {});
  });
  while (accepted < HostQueue::kCapacity - 1) std::this_thread::yield();
  std::this_thread::sleep_for(20ms);
  EXPECT_EQ(accepted, HostQueue::kCapacity - 1);
  gate.open();
  producer.join();
}

TEST_F(StreamTest, ManyThreadsShareAStream) {
  int unguarded = 0;
  {
    std::vector<std::jthread> threads(8);
    for (auto& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 2000; ++i) {
          auto task = make_task([&] { ++unguarded; });
          if (!main.queue().run_if_idle(*task)) main.queue().submit(std::move(task));
          if (i % 100 == 0) main.synchronize();
        }
      });
    }
  }
  main.synchronize();
  EXPECT_EQ(unguarded, 16000);
}

TEST_F(StreamTest, AnEventOrdersAnotherStreamWithoutBlockingTheHost) {
  Gate gate(side);
  int value = 0;
  int seen = 0;
  submit(side, [&] { value = 7; });
  Event event;
  event.record(side);
  event.block(main);
  submit(main, [&] { seen = value; });
  EXPECT_FALSE(event.query());
  gate.open();
  main.synchronize();
  EXPECT_EQ(seen, 7);
  EXPECT_TRUE(event.query());
}

TEST_F(StreamTest, AnUnrecordedEventIsComplete) {
  const Event event;
  event.block(main);
  EXPECT_TRUE(event.query());
  EXPECT_TRUE(main.query());
}

TEST_F(StreamTest, TimedEventsBracketTheWorkBetweenThem) {
  Event start(true);
  Event end(true);
  Gate gate(main);
  start.record(main);
  submit(main, [] { std::this_thread::sleep_for(20ms); });
  end.record(main);
  EXPECT_THAT([&] { start.milliseconds_until(end); },
              ThrowsMessage<std::runtime_error>(HasSubstr("complete")));
  gate.open();
  end.synchronize();
  EXPECT_GE(start.milliseconds_until(end), 20);
  EXPECT_THAT([&] { start.milliseconds_until(Event()); },
              ThrowsMessage<std::runtime_error>(HasSubstr("enable_timing")));
}

TEST_F(StreamTest, RaisesTheFirstFailureOnceAndGoesOn) {
  bool ran = false;
  fail_with(main, "first");
  fail_with(main, "second");
  submit(main, [&] { ran = true; });
  EXPECT_THAT([&] { device.synchronize(); },
              ThrowsMessage<std::runtime_error>(AllOf(HasSubstr("first"), HasSubstr("bad value"))));
  EXPECT_NO_THROW(main.synchronize());
  EXPECT_TRUE(ran);
}

TEST_F(StreamTest, EventsCarryOnlyEarlierFailures) {
  Event before;
  before.record(side);
  fail_with(side, "culprit");
  device.drain();
  EXPECT_NO_THROW(before.synchronize());
  main.wait_stream(side);
  EXPECT_THAT([&] { main.synchronize(); }, ThrowsMessage<std::runtime_error>(HasSubstr("culprit")));
  EXPECT_NO_THROW(side.synchronize());
}

TEST_F(StreamTest, AnInterruptedWaitLeavesTheStreamUsable) {
  Gate gate(main);
  set_wait_hooks({.check_interrupt = [] { throw std::domain_error("interrupted"); }});
  EXPECT_THROW(main.synchronize(), std::domain_error);
  set_wait_hooks({});
  gate.open();
  main.synchronize();
  EXPECT_TRUE(main.query());
}

TEST_F(StreamTest, EachPriorityHasAPoolOf32) {
  for (const int priority : {0, -1}) {
    std::set<int> ids;
    for (int i = 0; i < 100; ++i) {
      const Stream& stream = device.next_stream(priority);
      EXPECT_EQ(stream.priority(), priority);
      ids.insert(stream.id());
    }
    EXPECT_EQ(ids.size(), 32);
    EXPECT_FALSE(ids.contains(0));
  }
}

TEST(Selection, BelongsToTheThread) {
  std::thread([] {
    set_current_device(3);
    set_current_stream_id(3, 9);
    EXPECT_EQ(current_stream_id(current_device()), 9);
  }).join();
  EXPECT_EQ(current_device(), 0);
  EXPECT_EQ(current_stream_id(3), 0);
}

}  // namespace
}  // namespace anypu::runtime
