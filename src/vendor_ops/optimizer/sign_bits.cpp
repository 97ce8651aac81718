// Element 8b + i is bit i of byte b, and is set unless the element is negative.

#include <ATen/ops/constant_pad_nd.h>

#include "vendor_ops/cores/codes.h"
#include "vendor_ops/optimizer/schemas.h"

namespace anypu::vendor_ops {
namespace {

c10::SymInt per_row(const c10::SymInt& count, int64_t rows) {
  ANYPU_EXPECT(rows > 0 && count % rows == 0, "size must be positive and divide ", count, ", but is ", rows);
  return count / rows;
}

const Define<NpuSignBitsPack> kSignBitsPack({
    .contract = "input: float16|float32[signs] -> uint8[size, bytes]",
    .check = [](const auto& a,
                Sizes& sizes) { sizes.set("bytes", per_row((sizes["signs"] + 7) / 8, a.size)); },
    .reference = [](const auto& a) -> Tensors {
      const Tensor bytes = codes::pack(at::constant_pad_nd(a.input >= 0, {0, -a.input.numel() & 7}), 1);
      return {bytes.view({a.size, bytes.numel() / a.size})};
    },
});

const Define<NpuSignBitsUnpack> kSignBitsUnpack({
    .contract = "input: uint8[bytes], dtype: float32|float16 -> dtype[size, signs]",
    .check = [](const auto& a, Sizes& sizes) { sizes.set("signs", per_row(sizes["bytes"] * 8, a.size)); },
    .reference = [](const auto& a) -> Tensors {
      const Tensor signs = codes::unpack(a.input, 1).to(at::kChar).mul_(2).sub_(1);
      return {signs.view({a.size, signs.numel() / a.size})};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
