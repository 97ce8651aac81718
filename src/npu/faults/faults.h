#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

// Faults that a user asks for, to test their own recovery code. Thread-safe.
namespace anypu::npu {

struct Fault {
  enum class Kind { kBitFlip, kAllocation, kLaunch };

  Kind kind;
  int device;
  // "aten::add" stands for all its overloads. Empty means any launch.
  std::string operation;
  // How many occasions pass before the first fault, and how many then fail.
  int64_t after;
  int64_t count;
  // Counted in row-major order in the first result, modulo its size.
  int64_t element;
  // By default the second highest, which is the top of a float's exponent.
  std::optional<int> bit;
  std::atomic<int64_t> fired{0};
};

void arm_fault(std::shared_ptr<Fault> fault);
void disarm_fault(const std::shared_ptr<Fault>& fault);

// Adds the observer that makes launches fail.
void observe_faults();

extern std::atomic<bool> any_fault_armed;
inline bool faults_armed() { return any_fault_armed.load(std::memory_order_relaxed); }

// Throws OutOfMemory if this allocation is to fail.
void fail_allocation_if_due(int device, size_t bytes);

}  // namespace anypu::npu
