// Merges attentions over separate keys.

#include <ATen/ops/stack.h>

#include "vendor_ops/attention/schemas.h"

namespace anypu::vendor_ops::attention {
namespace {

const Define<NpuAttentionUpdate> kAttentionUpdate({
    .contract = "lse: float32[rows], local_out: float[rows, width], update_type = 1|0",
    .prepare = [](const auto& a) -> Outputs {
      ANYPU_EXPECT(!a.lse.empty() && a.lse.size() == a.local_out.size(),
                   "lse and local_out must have the same parts, but have ", a.lse.size(), " and ",
                   a.local_out.size());
      return {Output::like(a.local_out[0]), Output::like(a.update_type == 1 ? a.lse[0] : Tensor())};
    },
    .reference = [](const auto& a) -> Tensors {
      // Either infinity marks a part without keys, whose output may hold anything.
      const Tensor lse = at::stack(a.lse), is_empty = lse.isinf();
      const Tensor total = lse.masked_fill_(is_empty, -INFINITY).logsumexp(0);
      const Tensor shares = at::stack(a.local_out) * (lse - total).exp().unsqueeze(2);
      return {shares.masked_fill_(is_empty.unsqueeze(2), 0).sum(0), total};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
