#include "npu/device/hf32.h"

#include <atomic>

#include <ATen/Context.h>

#include "enable/enable.h"
#include "npu/handles.h"

namespace anypu::npu {
namespace {

std::atomic<bool> matmul_hf32{false};
std::atomic<bool> conv_hf32{true};

std::atomic<bool>& hf32_flag(std::string_view owner) { return owner == "matmul" ? matmul_hf32 : conv_hf32; }

void set_tf32_as_hf32() {
  if (!on_gpu()) return;
  for (int index = 0; runtime::Runtime::started() && index < runtime::Runtime::device_count(); ++index) {
    runtime_device(index).drain();
  }
  at::globalContext().setAllowTF32CuBLAS(matmul_hf32);
  at::globalContext().setAllowTF32CuDNN(conv_hf32);
}

const OnEnable kSetTf32(set_tf32_as_hf32);

}  // namespace

bool allows_hf32(std::string_view owner) { return hf32_flag(owner); }

void allow_hf32(std::string_view owner, bool allowed) {
  if (hf32_flag(owner).exchange(allowed) != allowed) set_tf32_as_hf32();
}

}  // namespace anypu::npu
