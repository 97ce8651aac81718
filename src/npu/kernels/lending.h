#pragma once

#include <cstddef>
#include <vector>

#include <c10/core/Allocator.h>
#include <c10/util/SmallVector.h>

namespace anypu::npu {

// Lets a kernel write straight into device memory. While a Lending lives, the lending allocator answers the
// chosen allocations of its thread with the outputs that the launch has already handed to the caller.
class Lending {
 public:
  Lending();
  ~Lending();
  Lending(const Lending&) = delete;

  // Answers the allocation with that ordinal, counted from 0 among those of exactly that size.
  void lend(void* address, size_t bytes, int ordinal);
  // Until the outputs are known nothing else bounds what a kernel takes. Past this, OutOfMemoryError is
  // thrown.
  void limit_to_device(int device) { limiting_device_ = device; }

  // For a kernel that keeps nothing: what else it allocates comes from memory that stays mapped.
  void use_workspace() { uses_workspace_ = true; }
  bool uses_workspace() const { return uses_workspace_; }
  bool is_lent(const void* address) const;
  // The ordinal of the latest allocation at the address, or -1.
  int ordinal_of(const void* address) const;

  // For the allocator. `take` returns null for an allocation that it should make itself.
  void* take(size_t bytes);
  void note(const void* address, size_t bytes);

 private:
  struct Loan {
    size_t bytes;
    int ordinal;
    void* address;
    // How many allocations of this size there were. Kept in the first loan of each size.
    int seen = 0;
  };
  struct Allocation {
    const void* address;
    size_t bytes;
  };

  Lending* outer_;
  int limiting_device_ = -1;
  bool sorted_ = false;
  bool uses_workspace_ = false;
  c10::SmallVector<Loan, 4> loans_;
  c10::SmallVector<Allocation, 16> allocations_;
};

// Allocates on the executor's kind of device. On the host it is the CPU's allocator.
c10::Allocator& lending_allocator();

}  // namespace anypu::npu
