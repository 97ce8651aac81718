#include "npu/faults/faults.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/text.h"
#include "npu/errors.h"
#include "npu/kernels/alias.h"
#include "npu/launch/observer.h"

namespace anypu::npu {
namespace {

struct ArmedFaults {
  std::mutex mutex;
  std::vector<std::shared_ptr<Fault>> all;
};

ArmedFaults& armed_faults() {
  static auto& faults = *new ArmedFaults();
  return faults;
}

class FaultObserver final : public LaunchObserver {
 public:
  std::unique_ptr<Work> observe(const runtime::Stream& stream, const Launch& launch,
                                std::unique_ptr<Work> work) override;
};

FaultObserver& fault_observer = *new FaultObserver();

void note_armed(bool armed) {
  any_fault_armed = armed;
  fault_observer.set_active(armed);
}

bool names_operation(std::string_view wanted, std::string_view name) {
  return wanted.empty() || wanted == name || wanted == name.substr(0, name.find('.'));
}

// Counts one occasion, and returns the faults that it sets off.
std::vector<std::shared_ptr<Fault>> due_faults(Fault::Kind kind, int device, std::string_view name) {
  ArmedFaults& armed = armed_faults();
  const std::lock_guard lock(armed.mutex);
  std::vector<std::shared_ptr<Fault>> due;
  for (const auto& fault : armed.all) {
    if (fault->kind != kind || fault->device != device || !names_operation(fault->operation, name)) continue;
    if (fault->after-- > 0) continue;
    ++fault->fired;
    due.push_back(fault);
  }
  std::erase_if(armed.all, [](const auto& fault) { return fault->fired == fault->count; });
  note_armed(!armed.all.empty());
  return due;
}

struct BitAddress {
  char* byte;
  uint8_t mask;
};

BitAddress locate_bit(const Fault& fault, const Access& result, const char* name) {
  const auto width = static_cast<int64_t>(8 * result.item_size);
  const int64_t bit = fault.bit ? *fault.bit : width - 2;
  TORCH_CHECK_VALUE(bit < width, "inject_fault: cannot flip bit ", bit, ", since the elements of ", name,
                    "'s result have ", width, " bits");
  int64_t offset = 0;
  int64_t rest = fault.element;
  for (size_t dimension = result.sizes.size(); dimension-- > 0;) {
    offset += rest % result.sizes[dimension] * result.strides[dimension];
    rest /= result.sizes[dimension];
  }
  char* first = static_cast<char*>(const_cast<void*>(result.first));
  return {first + offset * result.item_size + bit / 8, static_cast<uint8_t>(1 << bit % 8)};
}

std::unique_ptr<Work> FaultObserver::observe(const runtime::Stream& stream, const Launch& launch,
                                             std::unique_ptr<Work> work) {
  // A collective that was dropped would leave its handle waiting for ever.
  if (launch.involves_others() || work->may_block) return work;
  if (!due_faults(Fault::Kind::kLaunch, stream.device(), launch.name).empty()) {
    const std::string message = c10::str("inject_fault made this launch fail on ",
                                         npu_device(stream.device()), pta_error(ErrorCode::kAcl));
    return wrap_work(std::move(work), [message](Work& /*inner*/, RandomDraw /*numbers*/) {
      throw std::runtime_error(message);
    });
  }
  const auto* result = std::ranges::find_if(launch.accesses, [](const Access& access) {
    return access.writes() && access.item_size > 0 && c10::multiply_integers(access.sizes) > 0;
  });
  if (result == launch.accesses.end() || launch.kind == LaunchKind::kReplay) return work;
  for (const auto& fault : due_faults(Fault::Kind::kBitFlip, stream.device(), launch.name)) {
    work = wrap_work(std::move(work),
                     [flip = locate_bit(*fault, *result, launch.name)](Work& inner, RandomDraw numbers) {
                       inner.execute(numbers);
                       const KernelScope scope;
                       alias_of_bytes(flip.byte, 1).bitwise_xor_(flip.mask);
                     });
  }
  return work;
}

}  // namespace

std::atomic<bool> any_fault_armed{false};

void arm_fault(std::shared_ptr<Fault> fault) {
  fault->device = index_or_current(fault->device);
  runtime_device(fault->device);  // Throws if there is none.
  const std::lock_guard lock(armed_faults().mutex);
  armed_faults().all.push_back(std::move(fault));
  note_armed(true);
}

void disarm_fault(const std::shared_ptr<Fault>& fault) {
  const std::lock_guard lock(armed_faults().mutex);
  std::erase(armed_faults().all, fault);
  note_armed(!armed_faults().all.empty());
}

void observe_faults() { fault_observer.add(); }

void fail_allocation_if_due(int device, size_t bytes) {
  if (due_faults(Fault::Kind::kAllocation, device, "").empty()) return;
  throw OutOfMemory(c10::str("NPU out of memory. Tried to allocate ", format_size(bytes), " (NPU ", device,
                             "; inject_fault made this allocation fail)"));
}

}  // namespace anypu::npu
