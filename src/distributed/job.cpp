#include "distributed/job.h"

#include <ATen/MemoryOverlap.h>

#include "npu/handles.h"
#include "npu/kernels/alias.h"
#include "npu/kernels/executor.h"

namespace anypu::distributed {

void Routine::run(collectives::Communicator& communicator) const {
  staging.load();
  communicator.set_timeout(timeout);
  for (const auto& collective : collectives) collective(communicator);
  staging.store();
}

npu::Accesses Job::accesses() const {
  using Mode = npu::Access::Mode;
  npu::Accesses all;
  for (const Use& use : uses)
    all.push_back(npu::Access::of(use.tensor, !use.writes ? Mode::kRead
                                              : use.reads ? Mode::kUpdate
                                                          : Mode::kWrite));
  return all;
}

collectives::Block Job::use(const at::Tensor& tensor, bool reads, bool writes) {
  uses.push_back({tensor, reads, writes});
  const size_t count = tensor.nbytes() / size_of(engine_type(tensor.scalar_type()));
  if (count == 0) return {};
  npu::check_within_storage(tensor, name);
  const bool out_of_reach = tensor.is_privateuseone() && !npu::executor().abilities.memory_is_on_host;
  if (out_of_reach || !tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg()) {
    if (writes) at::assert_no_internal_overlap(tensor);
    return {routine.staging.add(npu::alias_of(tensor), reads, writes, buffers_), count};
  }
  return {writes ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()), count};
}

}  // namespace anypu::distributed
