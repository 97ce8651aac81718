#include <filesystem>
#include <fstream>
#include <future>

#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "anypu/anypu.h"
#include "cuda_driver/devices.h"
#include "portable/device/host.h"
#include "portable/dist/backend_registry.h"
#include "portable/dist/job.h"

namespace anypu {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class FakeHost : public ::testing::Test {
 protected:
  void SetUp() override {
    write("proc/meminfo", "MemTotal:  1000 kB\nMemFree: 1 kB\nMemAvailable:   800 kB\n");
    write("proc/self/status", "VmHWM:\t 30 kB\nVmRSS:\t 20 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }
  Memory memory() const { return portable::host_memory(root_); }

 private:
  std::filesystem::path root_ = ::testing::TempDir() + "anypu-host-" + std::to_string(getpid());
};

TEST_F(FakeHost, WithoutALimitTheFiguresAreTheMachines) {
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(memory().total, 1000 * 1024);
  EXPECT_EQ(memory().free, 800 * 1024);
  EXPECT_EQ(memory().allocated, 20 * 1024);
  EXPECT_EQ(memory().peak_reserved, 30 * 1024);
}

TEST_F(FakeHost, AnAncestorsLimitCountsAndItsFileCacheIsFree) {
  write("proc/self/cgroup", "0::/pod/task\n");
  write("sys/fs/cgroup/pod/task/memory.max", "max\n");
  write("sys/fs/cgroup/pod/memory.max", "5000\n");
  write("sys/fs/cgroup/pod/memory.current", "3000\n");
  write("sys/fs/cgroup/pod/memory.stat", "active_file 7\ninactive_file 500\n");
  EXPECT_EQ(memory().total, 5000);
  EXPECT_EQ(memory().free, 2500);
}

TEST_F(FakeHost, AVersionOneContainerSeesItsGroupAsTheRoot) {
  write("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "5000\n");
  EXPECT_EQ(memory().total, 4096);
  EXPECT_EQ(memory().free, 0);
}

TEST_F(FakeHost, AVersionOneHierarchyMayHaveSeveralControllers) {
  write("proc/self/cgroup", "4:cpu,memory:/job\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "4096\n");
  EXPECT_EQ(memory().total, 4096);
}

TEST_F(FakeHost, WhatCannotBeReadIsEmpty) {
  write("proc/self/status", "");
  EXPECT_EQ(memory().allocated, std::nullopt);
}

TEST(CudaDriver, ReadsTheListOfVisibleDevices) {
  for (const auto& [list, count] : {std::pair{"", 0}, {"-1", 0}, {"3, 1", 2}, {"0,9,1", 1}, {"1,1", 0}}) {
    EXPECT_EQ(cuda_driver::count_visible_devices(list, 4), count) << list;
  }
  EXPECT_EQ(cuda_driver::count_visible_devices("GPU-8932f937", 4), std::nullopt);
}

TEST(Random, ASeedOrAStateRepeatsTheDraws) {
  manual_seed(3);
  const at::Tensor state = rng_state();
  const at::Tensor first = at::rand({4}, device());
  EXPECT_FALSE(first.equal(at::rand({4}, device())));
  set_rng_state(state);
  EXPECT_TRUE(first.equal(at::rand({4}, device())));
  manual_seed(3);
  EXPECT_TRUE(first.equal(at::rand({4}, device())));
}

TEST(Streams, AGuardMakesAStreamCurrent) {
  const c10::Stream stream = create_stream();
  const auto guard = use_stream(stream);
  EXPECT_EQ(current_stream(), stream);
}

portable::GroupPtr gloo_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
  const auto gloo = portable::find_backend("gloo", c10::kCPU).value();
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, size);
  group->setBackend(c10::kCPU, c10d::ProcessGroup::GLOO, gloo(store, rank, size, std::chrono::minutes(1)));
  return group;
}

class Dist : public ::testing::Test {
 protected:
  void SetUp() override { setenv("GLOO_SOCKET_IFNAME", "lo", 1); }
  void TearDown() override { dist::shutdown(); }
};

TEST_F(Dist, CollectivesRunOnGlooWithoutPython) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const auto work = [&](int rank) {
    const portable::GroupPtr group = gloo_group(store, rank, 2);
    const at::Tensor mine = at::full({2}, rank + 1, at::kLong);
    EXPECT_EQ(dist::all_reduce(mine, dist::ReduceOp::kMean, group.get())[0].item<double>(), 1.5);
    EXPECT_EQ(dist::broadcast(mine, 1, group.get())[0].item<int>(), 2);
    EXPECT_THAT([&] { dist::all_gather(mine.slice(0, rank), group.get()); },
                ThrowsMessage<c10::Error>(HasSubstr("[2] on rank 0; [1] on rank 1")));
    dist::barrier(group.get());
  };
  auto other = std::async(std::launch::async, work, 1);
  work(0);
  other.get();
}

TEST_F(Dist, InitTakesTheCallersGroup) {
  const portable::GroupPtr group = gloo_group(c10::make_intrusive<c10d::HashStore>(), 0, 1);
  dist::init(group);
  dist::init();
  EXPECT_EQ(portable::default_group(), group);
  dist::shutdown();
  EXPECT_FALSE(portable::default_group());
}

TEST_F(Dist, AnUnknownBackEndIsNamed) {
  EXPECT_THAT([] { dist::init({.backend = "glue"}); }, ThrowsMessage<c10::Error>(HasSubstr("'glue'")));
}

TEST_F(Dist, MainProcessFirstKeepsTheBodysException) {
  EXPECT_THROW(dist::main_process_first([] { throw std::out_of_range("no data"); }), std::out_of_range);
  EXPECT_THAT([] { dist::main_process_first([] { dist::barrier(); }); },
              ThrowsMessage<c10::Error>(HasSubstr("inside main_process_first")));
  EXPECT_NO_THROW(dist::barrier());
}

}  // namespace
}  // namespace anypu
