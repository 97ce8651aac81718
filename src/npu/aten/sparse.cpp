// Sparse and nested tensors, with the operators that a card has for them.

#include <ATen/TensorOperators.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/native/SparseTensorUtils.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/copy_sparse_to_sparse.h>
#include <ATen/ops/result_type.h>

#include "npu/aten/borrowed_kernels.h"
#include "npu/aten/registration.h"
#include "npu/aten/sparse_operators.h"
#include "npu/errors.h"
#include "npu/findings/findings.h"
#include "npu/handles.h"
#include "npu/kernels/library.h"
#include "npu/rules/cpu_fallback.h"

// PyTorch exports this, but does not install its header.
namespace at::native {
using FlattenIndices = Tensor (*)(const Tensor&, IntArrayRef);
DECLARE_DISPATCH(FlattenIndices, flatten_indices_stub)
}  // namespace at::native

namespace anypu::npu {
namespace {

// Each column's place in row-major order.
at::Tensor flatten_indices(const at::Tensor& indices, c10::IntArrayRef sizes) {
  at::Tensor places = indices.new_zeros({indices.size(1)});
  for (int64_t dim = 0; dim < indices.size(0); ++dim) places = places * sizes[dim] + indices[dim];
  return places;
}

at::Tensor coo_like(const at::Tensor& like, const at::Tensor& indices, const at::Tensor& values) {
  return at::_sparse_coo_tensor_unsafe(indices, values, like.sizes(), values.options().layout(at::kSparse));
}

at::Tensor coalesce(const at::Tensor& self) {
  const at::Tensor indices = self._indices(), values = self._values();
  const auto [places, groups, counts] =
      at::_unique2(flatten_indices(indices, self.sizes()), /*sorted=*/true, /*return_inverse=*/true);
  std::vector<int64_t> sizes = values.sizes().vec();
  sizes[0] = places.numel();
  const auto wide = at::isReducedFloatingType(values.scalar_type()) ? at::kFloat : values.scalar_type();
  const at::Tensor sums = values.new_zeros(sizes, wide).index_add_(0, groups, values.to(wide));
  // The columns of a group are equal, so any of them may win.
  const at::Tensor columns = indices.new_empty({indices.size(0), sizes[0]}).index_copy_(1, groups, indices);
  return coo_like(self, columns, sums.to(values.scalar_type()))._coalesced_(true);
}

at::ScalarType check_operands(const char* name, const at::Tensor& self, const at::Tensor& other,
                              const at::Tensor& out) {
  const at::ScalarType dtype = at::result_type(self, other);
  TORCH_CHECK(c10::canCast(dtype, out.scalar_type()), name, ": Can't convert result type ", dtype,
              " to output ", out.scalar_type(), ops_error(ErrorCode::kType));
  for (const at::Tensor* operand : {&self, &other}) {
    TORCH_CHECK(operand->device() == out.device() || (operand->is_cpu() && operand->dim() == 0), name,
                ": expected all tensors on ", out.device(), ", but got one on ", operand->device(),
                ops_error(ErrorCode::kValue));
  }
  return dtype;
}

at::Tensor& add_to_dense(const at::Tensor& dense, const at::Tensor& sparse, const at::Scalar& alpha,
                         at::ScalarType dtype, at::Tensor& out) {
  const bool in_place = out.is_same(dense) && out.is_contiguous() && out.scalar_type() == dtype;
  const at::Tensor sums = in_place ? out : dense.new_empty(dense.sizes(), dtype).copy_(dense);
  if (const at::Tensor values = sparse._values(); values.numel() > 0) {
    const int64_t width = values.numel() / values.size(0);
    sums.view({-1, width})
        .index_add_(0, flatten_indices(sparse._indices(), sparse.sizes()),
                    values.reshape({-1, width}).to(dtype), alpha);
  }
  if (!in_place) out.resize_as_(dense).copy_(sums);
  return out;
}

at::Tensor& add_sparse(const at::Tensor& self, const at::Tensor& other, const at::Scalar& alpha,
                       at::Tensor& out) {
  TORCH_CHECK(other.is_sparse(), "add(sparse, dense) is not supported. Use add(dense, sparse) instead.",
              ops_error(ErrorCode::kValue));
  TORCH_CHECK(self.sizes() == other.sizes(), "add: expected 'self' and 'other' to have same size, but ",
              self.sizes(), " != ", other.sizes(), ops_error(ErrorCode::kValue));
  const at::ScalarType dtype = check_operands("add", self, other, out);
  if (!self.is_sparse()) return add_to_dense(self, other, alpha, dtype, out);
  if (other._nnz() == 0) return at::copy_sparse_to_sparse_(out, self);

  const at::Tensor added =
      alpha.equal(1) || alpha.equal(true) ? other._values().to(dtype) : other._values().to(dtype) * alpha;
  if (self._nnz() == 0)
    return at::copy_sparse_to_sparse_(
        out, coo_like(other, other._indices(), added)._coalesced_(other.is_coalesced()));
  TORCH_CHECK(self.sparse_dim() == other.sparse_dim(),
              "add: expected 'self' and 'other' to have same density, but ", self.sparse_dim(), " and ",
              other.sparse_dim(), " dimensions are sparse", ops_error(ErrorCode::kValue));
  const at::Tensor both = coo_like(self, at::cat({self._indices(), other._indices()}, 1),
                                   at::cat({self._values().to(dtype), added}));
  // Otherwise a running sum would grow without end.
  const bool is_crowded = both._nnz() > both.numel() || dtype != out.scalar_type();
  return at::copy_sparse_to_sparse_(out, is_crowded ? both.coalesce() : both);
}

at::Tensor& multiply_sparse(const at::Tensor& self, const at::Tensor& other, at::Tensor& out) {
  TORCH_CHECK(out.is_sparse(), "mul: expected 'out' to be a sparse tensor", ops_error(ErrorCode::kValue));
  check_operands("mul", self, other, out);
  const auto [sparse, factor] = self.is_sparse() ? std::tie(self, other) : std::tie(other, self);
  if (factor.dim() == 0 && !factor.is_sparse()) {
    const at::Tensor scaled = coo_like(sparse, sparse._indices().clone(), sparse._values() * factor);
    return at::copy_sparse_to_sparse_(out, at::Tensor(scaled)._coalesced_(sparse.is_coalesced()));
  }
  // As on a card, it takes the memory of the dense product.
  return at::copy_sparse_to_sparse_(out, (self.to_dense() * other.to_dense()).to_sparse(sparse.sparse_dim()));
}

at::Tensor largest_of_sparse(const at::Tensor& self) { return self.to_dense().max(); }

void reduce_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (chip().has_kernel_list) {
    CardFinding finding = fallback_of(c10::toString(op.operator_name()));
    finding.card_does = "A card copies the sparse tensor to the CPU, and reduces it there.";
    finding.evidence = "Ascend/pytorch torch_npu/csrc/aten/ops/SparseCsrReductionFallbackKernelNpu.cpp";
    finding.instead = "Reduce a dense tensor.";
    note_finding(finding);
    warn_of_fallback_once(finding.operation, "will fall back to CPU");
  }
  c10::IValue& self = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  const c10::Device device = self.toTensor().device();
  self = self.toTensor().cpu();
  op.callBoxed(stack);
  stack->back() = stack->back().toTensor().to(device);
}

}  // namespace

void register_sparse_tensors() {
  using c10::DispatchKey;
  at::native::flatten_indices_stub.set_privateuse1_dispatch_ptr(flatten_indices);
  borrow_kernels(
      DispatchKey::PrivateUse1, DispatchKey::CPU,
      "_to_sparse _to_sparse.sparse_dim _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc");

  borrow_kernels(DispatchKey::SparsePrivateUse1, DispatchKey::SparseCPU, kOperatorsOfBothLayouts);
  borrow_kernels(DispatchKey::SparsePrivateUse1, DispatchKey::SparseCPU, kCooOperators);
  kernel_library("aten", DispatchKey::SparsePrivateUse1)
      .impl("_coalesce", TORCH_FN(coalesce))
      .impl("add.out", TORCH_FN(add_sparse))
      .impl("mul.out", TORCH_FN(multiply_sparse))
      .impl("max", TORCH_FN(largest_of_sparse));
  refuse_other_operators(DispatchKey::SparsePrivateUse1, "sparse COO");

  borrow_kernels(DispatchKey::SparseCsrPrivateUse1, DispatchKey::SparseCsrCPU, kOperatorsOfBothLayouts);
  borrow_kernels(DispatchKey::SparseCsrPrivateUse1, DispatchKey::SparseCsrCPU, kCompressedOperators);
  kernel_library("aten", DispatchKey::SparseCsrPrivateUse1)
      .impl("_sparse_csr_sum.dim_dtype", torch::CppFunction::makeFromBoxedFunction<&reduce_on_cpu>())
      .impl("_sparse_csr_prod.dim_dtype", torch::CppFunction::makeFromBoxedFunction<&reduce_on_cpu>());
  refuse_other_operators(DispatchKey::SparseCsrPrivateUse1, "compressed sparse");

  borrow_kernels(DispatchKey::NestedTensorPrivateUse1, DispatchKey::NestedTensorCPU,
                 "unbind.int values _nested_tensor_size");
  refuse_other_operators(DispatchKey::NestedTensorPrivateUse1, "strided nested");
}

}  // namespace anypu::npu
