#include "vendor_ops/cores/communication.h"

#include "distributed/rules.h"

namespace anypu::vendor_ops::communication {

at::Tensor sum_over_ranks(const Group& group, const at::Tensor& values) {
  const at::Tensor sums = values.cpu().contiguous();
  group.engine->set_timeout(group.timeout);
  group.engine->all_reduce({sums.data_ptr(), static_cast<size_t>(sums.numel())}, sums.data_ptr(),
                           distributed::engine_type(sums.scalar_type()), collectives::Reduction::kSum);
  return sums.to(values.device());
}

}  // namespace anypu::vendor_ops::communication
