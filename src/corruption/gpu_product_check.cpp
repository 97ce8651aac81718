#include "corruption/gpu_product_check.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "npu/kernels/alias.h"
#include "npu/kernels/executor.h"
#include "npu/launch/launch.h"

namespace anypu::corruption {
namespace {

using at::Tensor;

// A LineSums for each row.
Tensor row_sums(const Tensor& a, const Tensor& b, const Tensor& c) {
  const Tensor signs =
      at::tensor(random_signs(c.size(-1))).unsqueeze(1).to(c.options(), /*non_blocking=*/true);
  const auto squares = [](const Tensor& matrix) { return matrix.square().sum(-1, /*keepdim=*/true); };
  return at::cat({c.matmul(signs), squares(c), a.matmul(b.matmul(signs)), a.square().matmul(squares(b))}, -1);
}

// Those of the rows, then those of the columns.
Tensor line_sums_on_host(const Tensor& a, const Tensor& b, const Tensor& c) {
  const npu::KernelScope scope(/*inference=*/false);
  const Tensor left = a.to(at::kDouble), right = b.to(at::kDouble), product = c.to(at::kDouble);
  return at::cat({row_sums(left, right, product), row_sums(right.mT(), left.mT(), product.mT())}, -2)
      .cpu()
      .contiguous();
}

}  // namespace

bool lies_on_gpu(const Tensor& tensor) {
  return tensor.is_cuda() || (tensor.is_privateuseone() && !npu::executor().abilities.memory_is_on_host);
}

std::optional<std::pair<Tensor, Tensor>> judge_on_gpu(const Tensor& a, const Tensor& b, const Tensor& c,
                                                      const Arithmetic& arithmetic) {
  Tensor sums;
  if (c.is_cuda()) {
    sums = line_sums_on_host(a, b, c);
  } else {
    // On aliases, since a chip may have no float64.
    constexpr const char* kName = "check_matmul";
    for (const Tensor& operand : {a, b, c}) npu::check_within_storage(operand, kName);
    npu::FunctionWork sum(
        [&] { sums = line_sums_on_host(npu::alias_of(a), npu::alias_of(b), npu::alias_of(c)); });
    npu::launch(runtime::current_stream(c.device().index()),
                {.name = kName,
                 .kind = npu::LaunchKind::kHostRead,
                 .accesses = {npu::reads(a), npu::reads(b), npu::reads(c)},
                 .work = std::move(sum)});
  }
  const int64_t height = c.size(-2), width = c.size(-1);
  const Tensor verdicts = at::empty(sums.sizes().slice(0, sums.dim() - 1), at::kByte);
  const auto* lines = static_cast<const LineSums*>(sums.const_data_ptr());
  auto* verdict = static_cast<Verdict*>(verdicts.mutable_data_ptr());
  for (int64_t i = 0; i < verdicts.numel(); ++i) {
    verdict[i] = judge_line(lines[i], i % (height + width) < height ? width : height, a.size(-1), arithmetic);
    if (verdict[i] == Verdict::kUnchecked) return std::nullopt;
  }
  return std::pair(verdicts.narrow(-1, 0, height), verdicts.narrow(-1, height, width));
}

}  // namespace anypu::corruption
