#include "distributed/job.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include "npu/alias.h"

namespace anypu::distributed {

void* Staging::add(at::Tensor tensor, bool reads, bool writes) {
  const npu::KernelScope scope(/*inference=*/false);
  at::Tensor stand_in = at::empty(tensor.sizes(), tensor.scalar_type());
  return entries_.emplace_back(Entry{std::move(tensor), std::move(stand_in), reads, writes})
      .stand_in.mutable_data_ptr();
}

void Staging::load() const {
  for (const Entry& entry : entries_) {
    const npu::KernelScope scope;
    if (entry.reads) entry.stand_in.copy_(entry.tensor);
  }
}

void Staging::store() const {
  for (const Entry& entry : entries_) {
    const npu::KernelScope scope;
    if (entry.writes) entry.tensor.copy_(entry.stand_in);
  }
}

void Routine::run(collectives::Communicator& communicator) const {
  staging.load();
  communicator.set_timeout(timeout);
  for (const auto& collective : collectives) collective(communicator);
  staging.store();
}

collectives::Block Job::use(const at::Tensor& tensor, bool reads, bool writes) {
  uses.push_back({tensor, writes});
  const size_t count = tensor.nbytes() / size_of(engine_type(tensor.scalar_type()));
  if (count == 0) return {};
  npu::check_within_storage(tensor, name);
  if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg()) {
    if (writes) at::assert_no_internal_overlap(tensor);
    return {routine.staging.add(npu::host_alias(tensor), reads, writes), count};
  }
  return {writes ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()), count};
}

}  // namespace anypu::distributed
