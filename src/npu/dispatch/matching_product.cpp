#include "npu/dispatch/matching_product.h"

#include <cstring>
#include <random>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty_like.h>

#include "npu/dispatch/plan.h"
#include "npu/parallel.h"
#include "numerics/ordered_product.h"

namespace anypu::npu {
namespace {

using numerics::OrderedProduct;

// Under these, packing or the trial would cost more than is gained. The trial copies all operands.
constexpr int64_t kFewestLines = 64;
constexpr int64_t kFewestTerms = 1 << 22;
constexpr int64_t kMostTrialElements = 1 << 26;

bool blas_is_narrower_than_processor() {
#ifdef __x86_64__
  // Zen 4 lacks this extension, and works on half of a vector at a time.
  static const bool narrower =
      at::hasMKL() && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
  return narrower;
#else
  return false;
#endif
}

// MKL's order may also depend on alignment.
bool is_plain_operand(const c10::IValue& argument) {
  if (!argument.isTensor()) return argument.isScalar() && argument.toScalar().equal(1);
  const at::Tensor& tensor = argument.toTensor();
  return tensor.scalar_type() == at::kFloat && tensor.is_non_overlapping_and_dense() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 64 == 0;
}

std::optional<OrderedProduct> describe_product(c10::ArrayRef<c10::IValue> arguments) {
  if (!std::ranges::all_of(arguments, is_plain_operand)) return std::nullopt;
  const bool has_bias = arguments.size() > 3;
  const at::Tensor& left = arguments[has_bias ? 1 : 0].toTensor();
  const at::Tensor& right = arguments[has_bias ? 2 : 1].toTensor();
  const at::Tensor& result = arguments.back().toTensor();
  const int64_t rows = left.size(0), depth = left.size(1), columns = right.size(1);
  if (std::min({rows, depth, columns}) < kFewestLines || result.numel() * depth < kFewestTerms ||
      left.numel() + right.numel() + 2 * result.numel() > kMostTrialElements || !result.is_contiguous() ||
      (has_bias && arguments[0].toTensor().sizes() != c10::IntArrayRef(columns))) {
    return std::nullopt;
  }
  const auto view = [](const at::Tensor& matrix) {
    return numerics::StridedMatrix{matrix.const_data_ptr<float>(), matrix.stride(0), matrix.stride(1)};
  };
  const float* bias = has_bias ? arguments[0].toTensor().const_data_ptr<float>() : nullptr;
  return OrderedProduct{view(left), view(right), bias,  result.mutable_data_ptr<float>(),
                        rows,       columns,     depth, 0};
}

void compute_in_parallel(const OrderedProduct& product, int threads) {
  parallel_ranges(product.block_count(threads), at::internal::GRAIN_SIZE, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) product.compute(block, threads);
  });
}

// The order of additions does not depend on the values, and any other order shows on random ones.
int32_t find_matching_run(const c10::OperatorHandle& out_form, c10::ArrayRef<c10::IValue> arguments,
                          int threads) {
  std::minstd_rand random;
  std::vector<c10::IValue> trial = arguments.vec();
  for (c10::IValue& argument : trial) {
    if (!argument.isTensor()) continue;
    const at::Tensor values = at::empty_like(argument.toTensor());
    std::generate_n(values.mutable_data_ptr<float>(), values.numel(),
                    [&] { return static_cast<float>(random()) * 0x1p-30F - 1; });
    argument = values;
  }
  std::optional<OrderedProduct> ours = describe_product(trial);
  if (!ours || ours->block_count(threads) < threads) return 0;
  torch::jit::Stack stack = trial;
  out_form.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);

  const float* theirs = ours->result;
  const at::Tensor result = at::empty_like(trial.back().toTensor());
  ours->result = result.mutable_data_ptr<float>();
  for (ours->run = std::min(ours->depth, OrderedProduct::kLongestRun); ours->run > 0; --ours->run) {
    int64_t column = 0;
    while (column < kFewestLines && ours->element(0, column) == theirs[column]) ++column;
    if (column < kFewestLines) continue;
    compute_in_parallel(*ours, threads);
    return std::memcmp(ours->result, theirs, result.nbytes()) == 0 ? static_cast<int32_t>(ours->run) : 0;
  }
  return 0;
}

}  // namespace

bool MatchingProduct::try_compute(const c10::OperatorHandle& out_form, c10::ArrayRef<c10::IValue> arguments) {
  if (!blas_is_narrower_than_processor()) return false;
  // With less, PyTorch does not call MKL.
  const auto precision =
      at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  if (precision != at::Float32Precision::NONE && precision != at::Float32Precision::IEEE) return false;
  std::optional<OrderedProduct> product = describe_product(arguments);
  if (!product) return false;

  const int threads = at::get_num_threads();
  Verdict verdict = verdict_;
  if (verdict.threads != threads)
    verdict_ = verdict = {threads, find_matching_run(out_form, arguments, threads)};
  if (verdict.run == 0) return false;
  product->run = verdict.run;
  compute_in_parallel(*product, threads);
  ++dispatch_counters().matched_products;
  return true;
}

}  // namespace anypu::npu
