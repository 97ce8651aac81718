#include "vendor_ops/cores/communication.h"

namespace anypu::vendor_ops::communication {

at::Tensor sum_over_ranks(const Group& group, const at::Tensor& values) {
  const at::Tensor sums = values.to(at::kCPU, at::kFloat).contiguous();
  group.engine->set_timeout(group.timeout);
  group.engine->all_reduce({sums.data_ptr(), static_cast<size_t>(sums.numel())}, sums.data_ptr(),
                           collectives::DataType::kFloat32, collectives::Reduction::kSum);
  return sums.to(values.device());
}

}  // namespace anypu::vendor_ops::communication
