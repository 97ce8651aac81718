#pragma once

#include <cstddef>
#include <vector>

#include <c10/core/Allocator.h>
#include <c10/util/SmallVector.h>

namespace anypu::npu {

// Note [Lending]: a launch returns its outputs before the kernel runs, but PyTorch's kernels allocate their
// own. So while a Lending lives, the lending allocator answers chosen allocations of its thread with those
// outputs, and the kernel writes straight into device memory. On the host that allocator replaces the CPU's
// for the whole process. Four invariants make this safe:
//  - Note [Lending: other threads pass through]. Without a Lending on the calling thread, every request goes
//    to the allocator that was replaced, unchanged.
//  - Note [Lending: a loan owns nothing]. Its deleter does nothing, so a kernel may free it or keep it, and
//    the caching allocator alone decides when the block is reused. Kernels that may keep a tensor past their
//    return, which are users' own, get no loans.
//  - Note [Lending: a guess is never trusted]. A loan is picked by its exact size and its ordinal among the
//    requests of that size, as seen in an earlier run. After each run the results' addresses are compared
//    with the plan. One that lies elsewhere is copied, and the ordinal is corrected.
//  - Note [Lending: clear the way first]. After a wrong guess a loan may hold another result. Every such
//  result
//    is moved out before anything is copied in.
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

// For the executor to call when it is installed. The first names the allocator that serves all but loans.
// After the second, kernels' large temporaries come from host memory that stays mapped.
void lend_in_front_of(c10::Allocator* allocator);
void keep_temporaries_mapped();

}  // namespace anypu::npu
