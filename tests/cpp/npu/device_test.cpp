// The device in a process without Python.

#include "anypu/device.h"

#include <ATen/ops/ones.h>
#include <c10/core/StreamGuard.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>

#include "anypu/npu.h"
#include "anypu/precision.h"
#include "anypu/stream.h"

namespace {

struct NpuTest : testing::Test {
  NpuTest() { anypu::npu::enable({.devices = 2, .memory = "1 GiB", .sanitize = true}); }
};

TEST_F(NpuTest, RunsBackward) {
  const at::Tensor x = at::ones({100, 100}, at::Device("npu:1")).requires_grad_();
  EXPECT_EQ(torch::autograd::grad({x.mm(x).sum()}, {x})[0].mean().item<float>(), 200);
}

TEST_F(NpuTest, AnswersThePortableApi) {
  EXPECT_EQ(anypu::device_name(), "Ascend910B3");
  EXPECT_EQ(anypu::device_properties().total_memory, 1 << 30);
  anypu::set_precision({.fast_matmul = true});
  EXPECT_EQ(anypu::precision().fast_matmul, true);
}

TEST_F(NpuTest, ARaceNamesTheProgramsFrame) {
  const at::Tensor x = at::ones({10}, at::Device("npu"));
  const c10::StreamGuard side(anypu::create_stream());
  EXPECT_THAT([&] { x.sum(); }, testing::ThrowsMessage<std::runtime_error>(
                                    testing::ContainsRegex("read by aten::sum.*npu_test\\+0x")));
}

TEST_F(NpuTest, RefusesOtherOptionsLater) {
  EXPECT_THAT([] { anypu::npu::enable({.devices = 3}); },
              testing::ThrowsMessage<c10::Error>(testing::HasSubstr("ERR00007")));
}

}  // namespace
