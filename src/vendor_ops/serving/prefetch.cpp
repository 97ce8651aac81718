#include "npu/device/formats.h"
#include "vendor_ops/serving/schemas.h"

namespace anypu::vendor_ops {
namespace {

// A hint for a card's cache, so it is only checked.
const Define<NpuPrefetch> kPrefetch({
    .check =
        [](const auto& a, Sizes&) {
          const c10::SymInt elements =
              npu::private_format_of(a.input) ? npu::physical_size(a.input) : a.input.sym_numel();
          const c10::SymInt bytes = elements * a.input.element_size();
          ANYPU_EXPECT(a.max_size > 0, "max_size must be positive, but is ", a.max_size);
          ANYPU_EXPECT(a.offset >= 0 && bytes > a.offset, "offset must lie within the input's ", bytes,
                       " bytes, but is ", a.offset);
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
