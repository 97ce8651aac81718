#include "npu/dry/accounting.h"

#include <c10/core/GradMode.h>

#include "npu/findings/calls.h"
#include "npu/findings/source_line.h"
#include "npu/handles.h"
#include "npu/kernels/executor.h"
#include "runtime/dry/progress.h"

namespace anypu::npu {
namespace {

using runtime::Ledger;
using runtime::MemoryKind;

// The least that a kernel of the vendor's asks for. What it needs beyond that is not published.
constexpr int64_t kSystemWorkspaceBytes = int64_t{16} << 20;
// A row's largest score and its sum, each as eight floats.
constexpr int64_t kRowStatisticsBytes = 64;
constexpr int64_t kCausalMaskBytes = int64_t{2048} * 2048;
// Enough for a few steps of a large model.
constexpr size_t kMostSnapshotSteps = 200000;

std::atomic<bool> optimizer_is_stepping{false};
AccountingHooks python_hooks{};

MemoryKind likely_kind(const runtime::Stream& stream) {
  if (optimizer_is_stepping) return MemoryKind::kOptimizerState;
  // Sharding gathers and scatters on streams of its own.
  if (stream.id() != 0) return MemoryKind::kBuffers;
  // A checkpoint's second forward pass records a graph.
  return is_in_backward() && !c10::GradMode::is_enabled() ? MemoryKind::kGradients : MemoryKind::kActivations;
}

}  // namespace

void open_accounts() {
  for (int device = 0; device < runtime::Runtime::device_count(); ++device) {
    if (chip().is_card()) take_outside_allocator(device, Ledger::Outside::kWorkspace, kSystemWorkspaceBytes);
    if (!runtime::Runtime::settings().reports.empty() && python_hooks.gather_stack != nullptr)
      runtime_device(device).allocator().record_history(kMostSnapshotSteps, python_hooks.gather_stack);
  }
}

void account_for(const runtime::Block& block) {
  const int device = block.stream->device();
  Ledger::of_process().add({device, block.address, block.requested, block.size, current_source_line().text},
                           likely_kind(*block.stream), block.owner->stats().reserved_bytes[0].current);
}

void account_for_free(runtime::Block& block) {
  const Ledger::Entry entry = Ledger::of_process().remove(block.address);
  block.is_untouched = !entry->holds_values;
  if (entry->companion_bytes > 0)
    take_outside_allocator(entry->origin.device, Ledger::Outside::kAttention, -entry->companion_bytes);
}

void account_for_attention(const at::Tensor& logsumexp, const at::Tensor& key, bool causal, bool drops) {
  if (!is_dry_run() || !chip().is_card() || logsumexp.key_set().has(c10::DispatchKey::Python) ||
      logsumexp.numel() == 0)
    return;
  const int64_t rows = logsumexp.numel();
  const int64_t bytes = rows * kRowStatisticsBytes - static_cast<int64_t>(logsumexp.nbytes()) +
                        (causal ? kCausalMaskBytes : 0) + (drops ? rows * key.size(2) / 8 : 0);
  Ledger::of_process().add_companion(logsumexp.storage().data(), bytes);
  take_outside_allocator(logsumexp.device().index(), Ledger::Outside::kAttention, bytes);
}

void account_for_shortage(int device, size_t bytes) {
  const runtime::CachingAllocator& allocator = runtime_device(device).allocator();
  if (python_hooks.label_tensors != nullptr) python_hooks.label_tensors();
  Ledger::of_process().note_shortage(
      device, {current_source_line().text, static_cast<int64_t>(bytes), allocator.bytes_lacking_for(bytes)},
      allocator.stats().reserved_bytes[0].current);
  runtime::publish_dry_run(runtime::Runtime::settings());
}

void take_outside_allocator(int device, Ledger::Outside part, int64_t bytes) {
  Ledger::of_process().add_outside(device, part, bytes);
  // A size that the user gave is the allocator's alone, as in a real run.
  if (!runtime::Runtime::settings().memory) runtime_device(device).allocator().take_outside(bytes);
}

void set_in_optimizer_step(bool is_in_step) { optimizer_is_stepping = is_in_step; }

void set_accounting_hooks(AccountingHooks hooks) { python_hooks = hooks; }

}  // namespace anypu::npu
