#include "npu/device/hf32.h"

#include <atomic>

#include "npu/kernels/executor.h"

namespace anypu::npu {
namespace {

std::atomic<bool> matmul_hf32{false};
std::atomic<bool> conv_hf32{true};

std::atomic<bool>& hf32_flag(std::string_view owner) { return owner == "matmul" ? matmul_hf32 : conv_hf32; }

}  // namespace

bool allows_hf32(std::string_view owner) { return hf32_flag(owner); }

void allow_hf32(std::string_view owner, bool allowed) {
  if (hf32_flag(owner).exchange(allowed) != allowed) apply_hf32();
}

void apply_hf32() { executor().use_hf32(matmul_hf32, conv_hf32); }

}  // namespace anypu::npu
