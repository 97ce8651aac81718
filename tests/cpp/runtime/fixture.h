#pragma once

#include <future>

#include <gmock/gmock.h>

#include "runtime/device.h"
#include "runtime/host_executor.h"

namespace anypu::runtime {

inline constexpr size_t kMebibyte = 1U << 20;

template <typename Function>
void submit(const Stream& stream, Function function, const char* name = "task") {
  auto task = make_task(std::move(function));
  task->name = name;
  stream.queue().submit(std::move(task));
}

// Blocks a stream until it is opened or destroyed.
class Gate {
 public:
  explicit Gate(const Stream& stream) {
    submit(stream, [opened = opened_.get_future()] { opened.wait(); });
  }
  void open() { opened_.set_value(); }

 private:
  std::promise<void> opened_;
};

// One device of 64 MiB, with the default chip's padding.
struct DeviceTest : testing::Test {
  ~DeviceTest() override { device.drain(); }

  HostMemory memory;
  HostExecutor executor{memory};
  Device device{0, executor, Settings{.memory = 64 * kMebibyte}};
  const Stream& main = device.stream(0);
  const Stream& side = device.next_stream(0);
};

}  // namespace anypu::runtime
