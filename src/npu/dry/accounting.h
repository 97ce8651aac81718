#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/dry/ledger.h"
#include "runtime/memory/block_pool.h"

// Tells a dry run's ledger what the allocator does.
namespace anypu::npu {

// When the devices start.
void open_accounts();
void account_for(const runtime::Block& block);
// Before the block goes back to the allocator.
void account_for_free(runtime::Block& block);
// Adds what a card's fused attention keeps for backward beyond the CPU's. It does nothing in a real run.
void account_for_attention(const at::Tensor& logsumexp, const at::Tensor& key, bool causal, bool drops);
void account_for_shortage(int device, size_t bytes);

// Takes memory that a card's allocator could not have, or with a negative number returns it.
void take_outside_allocator(int device, runtime::Ledger::Outside part, int64_t bytes);

// While it is set, what is allocated is taken for the optimizer's.
void set_in_optimizer_step(bool is_in_step);

// Set once, by the bindings.
struct AccountingHooks {
  // Called when memory runs out.
  void (*label_tensors)();
  // For the snapshot that goes with a report.
  std::shared_ptr<void> (*gather_stack)();
};
void set_accounting_hooks(AccountingHooks hooks);

}  // namespace anypu::npu
