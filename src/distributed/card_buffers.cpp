#include "distributed/card_buffers.h"

#include "npu/dry/accounting.h"
#include "npu/findings/variables.h"
#include "npu/handles.h"
#include "npu/kernels/executor.h"

namespace anypu::distributed {
namespace {

constexpr int64_t kGroupMegabytes = 200;
constexpr int64_t kPairMegabytes = 20;
// One to send from, and one to receive into.
constexpr int64_t kBuffersOfCommunicator = 2;

}  // namespace

void CardBuffers::open_group(int device, std::optional<int64_t> megabytes) {
  open(device, std::nullopt,
       megabytes.value_or(npu::vendor_number("HCCL_BUFFSIZE").value_or(kGroupMegabytes)));
}

void CardBuffers::open_pair(int device, int peer) {
  if (!npu::is_dry_run()) return;
  const int64_t megabytes = npu::vendor_number("P2P_HCCL_BUFFSIZE").value_or(kPairMegabytes);
  megabytes == 0 ? open_group(device, std::nullopt) : open(device, peer, megabytes);
}

void CardBuffers::open(int device, std::optional<int> peer, int64_t megabytes) {
  if (!npu::is_dry_run() || !npu::chip().is_card()) return;
  const int64_t bytes = kBuffersOfCommunicator * std::clamp<int64_t>(megabytes, 0, INT32_MAX) << 20;
  const std::lock_guard lock(mutex_);
  if (bytes_.try_emplace({device, peer}, bytes).second)
    npu::take_outside_allocator(device, runtime::Ledger::Outside::kCollectives, bytes);
}

void CardBuffers::release() {
  const std::lock_guard lock(mutex_);
  for (const auto& [place, bytes] : std::exchange(bytes_, {}))
    npu::take_outside_allocator(place.first, runtime::Ledger::Outside::kCollectives, -bytes);
}

}  // namespace anypu::distributed
