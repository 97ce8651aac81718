// A barrier on the stream.

#include "vendor_ops/comm/group_size.h"
#include "vendor_ops/comm/schemas.h"
#include "vendor_ops/cores/communication.h"

namespace anypu::vendor_ops {
namespace {

const Define<PrivateNpuDistributeBarrier> kDistributeBarrier({
    .contract = "x_ref: any, time_out: int32[1], unsupported('anypu has a fixed set of ranks': elastic_info)",
    .check = [](const auto& a, Sizes&) { expect_group_size("world_size", a.world_size, a.group); },
    .compute =
        [](const auto& a, Results) {
          communication::sum_over_ranks(*a.call.group, a.x_ref.new_zeros({1}, at::kFloat));
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
