#include "vendor_ops/cores/factor.h"

#include <algorithm>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops {
namespace {

constexpr int64_t kExponentBlock = 32, kFloat8Block = 128;

bool lies_transposed(const at::Tensor& tensor) {
  return tensor.sym_stride(-2) == 1 && tensor.sym_stride(-1) == tensor.sym_size(-2) &&
         (tensor.sym_size(-1) != 1 || tensor.sym_size(-2) != 1);
}

c10::SymInt blocks_in(const c10::SymInt& size, int64_t block) { return (size + (block - 1)) / block; }

// For each index in [begin, begin + count), the entry of its block.
at::Tensor spread(const at::Tensor& grid, int64_t dim, int64_t block, int64_t begin, int64_t count) {
  if (block == 0) return grid;
  if (block == 1) return grid.narrow(dim, begin, count);
  return grid.index_select(
      dim, at::arange(begin, begin + count, grid.options().dtype(at::kLong)).floor_divide_(block));
}

}  // namespace

Factor::Factor(Side side, const char* name, const at::Tensor& stored, std::optional<int64_t> code,
               bool is_stack)
    : side_(side),
      name_(name),
      stored_(stored),
      dtype_(&codes::held_by(name, stored, code)),
      shape_(stored.sym_sizes()),
      is_stack_(is_stack) {
  ANYPU_EXPECT(stored.dim() >= 2, name, " must have at least 2 dimensions, but has the shape ", shape());
  const bool is_float = dtype_->name.find("float") != std::string_view::npos && dtype_->bits <= 32;
  ANYPU_EXPECT_OR(kType, is_float || (is_integer() && is_quantized()), name, " cannot be ", dtype_->name,
                  ". If it carries another dtype, name that");
  if (dtype_->bits != 4) return;
  const bool transposed = lies_transposed(stored);
  shape_[shape_.size() - (transposed ? 2 : 1)] *= 2 * stored.element_size();
  packs_inner_ = transposed == (side == kRight);
}

int64_t Factor::block_for(const c10::SymInt& size, const c10::SymInt& count, int64_t wanted) const {
  if (wanted > 0) return count == blocks_in(size, wanted) ? wanted : -1;
  if (count == size) return 1;
  if (count == 1) return 0;
  if (dtype_->bits == 8 && !is_integer() && count == blocks_in(size, kFloat8Block)) return kFloat8Block;
  return count > 0 && size > 0 && size % count == 0 ? (size / count).guard_int(__FILE__, __LINE__) : -1;
}

bool Factor::read_layout(c10::SymIntArrayRef sizes, Blocks blocks) {
  c10::SymIntArrayRef batch = shape().slice(0, shape_.size() - 2);
  if (is_stack_) {
    if (sizes.empty() || sizes[0] != batch[0]) return false;
    sizes = sizes.slice(1);
    batch = {};
  }
  if (sizes.size() <= 1) {
    const c10::SymInt count = c10::multiply_integers(sizes);
    // A batch of rows may have its scales in one list.
    const bool is_flat = side_ == kLeft && count == c10::multiply_integers(batch) * outer();
    outer_block_ = count == outer() || is_flat ? 1 : 0;
    return !has_exponents() && (outer_block_ == 1 || count == 1);
  }
  has_pairs_ = has_exponents() && sizes.size() == batch.size() + 3;
  if (has_pairs_ && sizes.back() != 2) return false;
  const size_t first = sizes.size() - (has_pairs_ ? 3 : 2);
  if (first > 0 && sizes.slice(0, first) != batch) return false;
  const c10::SymInt& outer_count = sizes[first + (side_ == kLeft ? 0 : 1)];
  const c10::SymInt& inner_count = sizes[first + (side_ == kLeft ? 1 : 0)];
  if (has_exponents()) {
    outer_block_ = 1;
    inner_block_ = kExponentBlock;
    return blocks.outer <= 1 && (blocks.inner == 0 || blocks.inner == kExponentBlock) &&
           outer_count == outer() && inner_count == blocks_in(inner(), (has_pairs_ ? 2 : 1) * kExponentBlock);
  }
  outer_block_ = block_for(outer(), outer_count, blocks.outer);
  inner_block_ = inner_count == 1 && blocks.inner == 0 ? 0 : block_for(inner(), inner_count, blocks.inner);
  return outer_block_ >= 0 && inner_block_ >= 0;
}

Factor& Factor::scale_by(const char* name, const at::Tensor& scale, std::optional<int64_t> code,
                         Blocks blocks) {
  if (!scale.defined()) return *this;
  ANYPU_EXPECT_OR(kType, is_quantized(), name, " is for a quantized factor, but ", name_, " is ",
                  dtype_->name);
  scale_ = scale;
  scale_dtype_ = &codes::held_by(name, scale, code);
  if (scale_dtype_->torch == at::kByte) scale_dtype_ = find_dtype("float8_e8m0fnu");
  codes::named(name, scale_dtype_->code, "float32|bfloat16|float16|int64|uint64|float8_e8m0fnu");
  ANYPU_EXPECT(read_layout(scale.sym_sizes(), blocks), name, " has the shape ", scale.sym_sizes(),
               ", which does not fit the ", shape(), " values of ", name_,
               has_exponents()    ? " in pairs of blocks of 32"
               : blocks.inner > 0 ? c10::str(" in groups of ", blocks.inner)
                                  : "");
  return *this;
}

Factor& Factor::shift_by(const char* name, const at::Tensor& offset, int times) {
  if (!offset.defined()) return *this;
  ANYPU_EXPECT(has_scale(), name, " needs a scale");
  expect_shape(name, offset, {c10::SymDimVector(scale_.sym_sizes())});
  offset_ = offset;
  offset_times_ = times;
  return *this;
}

Factor Factor::matrix_of(int64_t group) const {
  Factor matrix = *this;
  for (at::Tensor* part : {&matrix.stored_, &matrix.scale_, &matrix.offset_}) {
    if (part->defined()) *part = part->select(0, group);
  }
  matrix.shape_.erase(matrix.shape_.begin());
  matrix.is_stack_ = false;
  return matrix;
}

Factor Factor::rows(int64_t begin, int64_t count) const {
  Factor part = *this;
  part.stored_ = stored_.narrow(0, begin, count);
  if (outer_block_ == 1 && scale_.dim() > 0) part.scale_ = scale_.narrow(0, begin, count);
  part.shape_[0] = count;
  return part;
}

at::Tensor Factor::as_grid(const at::Tensor& scales) const {
  if (scales.dim() <= 1 && scales.numel() == (outer_block_ == 0 ? 1 : outer()))
    return scales.reshape({scales.numel(), 1});
  if (scales.dim() <= 1) return scales.reshape(stored_.sizes().slice(0, stored_.dim() - 1)).unsqueeze(-1);
  const at::Tensor grid = side_ == kLeft ? scales : has_pairs_ ? scales.transpose(-3, -2) : scales.mT();
  return spread(has_pairs_ ? grid.flatten(-2) : grid, -2, outer_block_, 0, outer().expect_int());
}

at::Tensor Factor::panel(int64_t begin, int64_t count) const {
  const at::Tensor stored = side_ == kLeft ? stored_ : stored_.mT();
  const int64_t packing = dtype_->bits == 4 ? 2 * stored.element_size() : 1;
  at::Tensor values = packs_inner_
                          ? codes::decode(stored.narrow(-1, begin / packing, count / packing), *dtype_)
                          : codes::decode(stored.narrow(-1, begin, count).mT(), *dtype_).mT();
  if (offset_.defined())
    values = values.add(spread(as_grid(as_float(offset_)), -1, inner_block_, begin, count), offset_times_);
  if (inner_block_ == 0) return values;
  return values * spread(as_grid(codes::decode(scale_, *scale_dtype_)), -1, inner_block_, begin, count);
}

at::Tensor Factor::outer_scales() const {
  return has_scale() && inner_block_ == 0 ? as_grid(codes::decode(scale_, *scale_dtype_)) : at::Tensor();
}

GroupFactors::GroupFactors(const char* name, at::TensorList weights, std::optional<int64_t> code) {
  ANYPU_EXPECT(!weights.empty(), name, " must not be empty");
  for (const at::Tensor& weight : weights) {
    const bool is_stack = weights.size() == 1 && weight.dim() == 3;
    ANYPU_EXPECT(is_stack || weight.dim() == 2, name,
                 " must hold matrices or one stack of them, but has a tensor of the shape ",
                 weight.sym_sizes());
    all.emplace_back(Factor::kRight, name, weight, code, is_stack);
  }
}

GroupFactors& GroupFactors::scale_by(const char* name, at::TensorList scales, std::optional<int64_t> code) {
  ANYPU_EXPECT(scales.empty() || scales.size() == all.size(), name, " must hold one tensor for each weight");
  for (size_t i = 0; i < scales.size(); ++i) all[i].scale_by(name, scales[i], code);
  return *this;
}

GroupFactors& GroupFactors::shift_by(const char* name, at::TensorList offsets) {
  ANYPU_EXPECT(offsets.empty() || offsets.size() == all.size(), name,
               " must hold one tensor for each weight");
  for (size_t i = 0; i < offsets.size(); ++i) all[i].shift_by(name, offsets[i]);
  return *this;
}

at::Tensor GroupFactors::part_of(at::TensorList tensors, int64_t group) const {
  return tensors.empty() || !tensors[0].defined() ? at::Tensor()
         : is_stack()                             ? tensors[0][group]
                                                  : tensors[group];
}

}  // namespace anypu::vendor_ops
