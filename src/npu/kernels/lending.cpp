#include "npu/kernels/lending.h"

#include <algorithm>

#include <c10/core/CPUAllocator.h>

#include "base/text.h"
#include "npu/handles.h"
#include "npu/kernels/executor.h"
#include "runtime/memory/workspace.h"
#include "runtime/streams/host_queue.h"

namespace anypu::npu {
namespace {

constinit thread_local Lending* active_lending = nullptr;

// Only on the host, where malloc keeps smaller pieces by itself.
runtime::Workspace* workspace = nullptr;
constexpr size_t kSmallestInWorkspace = 64U << 10;
constexpr size_t kWorkspaceBytes = 256U << 20;

// Passes everything on to the allocator that it replaced, except on a thread that is running a kernel.
class LendingAllocator final : public c10::Allocator {
 public:
  static inline c10::Allocator* inner = nullptr;

  c10::DataPtr allocate(size_t bytes) override {
    Lending* lending = active_lending;
    if (lending == nullptr || bytes == 0) return inner->allocate(bytes);
    c10::DataPtr data = allocate_for_kernel(*lending, bytes);
    lending->note(data.get(), bytes);
    return data;
  }
  // oneDNN frees its workspaces by address, and one of them may have been answered with a loan.
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* address) {
      if (workspace != nullptr && workspace->owns(address)) return workspace->free(address);
      if (active_lending == nullptr || !active_lending->is_lent(address)) inner->raw_deallocate(address);
    };
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner->copy_data(to, from, bytes);
  }

 private:
  static c10::DataPtr allocate_for_kernel(Lending& lending, size_t bytes) {
    if (void* lent = lending.take(bytes)) return {lent, lent, c10::NoDelete, executor().running_device()};
    const bool in_workspace =
        lending.uses_workspace() && bytes >= kSmallestInWorkspace && workspace != nullptr;
    void* kept = in_workspace ? workspace->allocate(bytes) : nullptr;
    if (kept == nullptr) return inner->allocate(bytes);
    return {kept, kept, [](void* address) { workspace->free(address); }, c10::kCPU};
  }
};

void check_room_for(size_t bytes, int device) {
  // Reading the machine's figures is too slow for small requests, which cannot do harm.
  if (bytes < 64U << 20) return;
  const uint64_t room =
      std::min(runtime_device(device).allocator().capacity(),
               executor().abilities.memory_is_on_host ? runtime::available_host_memory() : UINT64_MAX);
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= room, "NPU out of memory. Tried to allocate ",
                   format_size(bytes), " (NPU ", device, "; ", format_size(room),
                   " is the most that the device and this machine could give).");
}

}  // namespace

void lend_in_front_of(c10::Allocator* allocator) { LendingAllocator::inner = allocator; }

void keep_temporaries_mapped() {
  workspace = new runtime::Workspace(kWorkspaceBytes);
  runtime::call_on_resting_workers([] { workspace->trim(); });
}

c10::Allocator& lending_allocator() {
  static auto& allocator = *new LendingAllocator();
  return allocator;
}

Lending::Lending() : outer_(std::exchange(active_lending, this)) {}

Lending::~Lending() { active_lending = outer_; }

void Lending::lend(void* address, size_t bytes, int ordinal) { loans_.push_back({bytes, ordinal, address}); }

void* Lending::take(size_t bytes) {
  if (limiting_device_ >= 0) check_room_for(bytes, limiting_device_);
  const auto key = [](const Loan& loan) { return std::pair(loan.bytes, loan.ordinal); };
  if (!std::exchange(sorted_, true) && loans_.size() > 1) std::ranges::sort(loans_, {}, key);
  auto* const first = std::ranges::lower_bound(loans_, bytes, {}, &Loan::bytes);
  if (first == loans_.end() || first->bytes != bytes) return nullptr;
  const std::pair wanted(bytes, first->seen++);
  auto* const loan = std::ranges::lower_bound(first, loans_.end(), wanted, {}, key);
  return loan != loans_.end() && key(*loan) == wanted ? loan->address : nullptr;
}

void Lending::note(const void* address, size_t bytes) {
  // A kernel that allocates in a long loop has usually made its outputs before.
  if (allocations_.size() < 1U << 16) allocations_.push_back({address, bytes});
}

bool Lending::is_lent(const void* address) const {
  return std::ranges::find(loans_, address, &Loan::address) != loans_.end();
}

int Lending::ordinal_of(const void* address) const {
  const auto latest =
      std::ranges::find(allocations_.rbegin(), allocations_.rend(), address, &Allocation::address);
  if (latest == allocations_.rend()) return -1;
  return static_cast<int>(
      std::ranges::count(std::next(latest), allocations_.rend(), latest->bytes, &Allocation::bytes));
}

}  // namespace anypu::npu
