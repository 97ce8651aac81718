#pragma once

#include <vector>

#include "vendor_ops/cores/codes.h"

namespace anypu::vendor_ops {

// One factor of a product, with its scales. Making one only checks shapes, which may be symbolic.
// Its `outer` dimension is a left factor's rows and a right factor's columns, and `inner` is the other.
class Factor {
 public:
  enum Side { kLeft, kRight };
  // How many values share a scale along each dimension. 0 leaves it to the scale's shape.
  struct Blocks {
    int64_t outer = 0, inner = 0;
  };

  // `code` is for codes::held_by(). Values of 4 bits lie together along the dimension that is innermost in
  // memory. A stack has one matrix for each group, and so have its scales.
  Factor(Side side, const char* name, const at::Tensor& stored, std::optional<int64_t> code = {},
         bool is_stack = false);

  // Takes one scale, one for each outer index, a matrix of them for blocks, or exponents for blocks of 32,
  // alone or in pairs. An undefined tensor does nothing.
  Factor& scale_by(const char* name, const at::Tensor& scale, std::optional<int64_t> code, Blocks blocks);
  Factor& scale_by(const char* name, const at::Tensor& scale, std::optional<int64_t> code = {}) {
    return scale_by(name, scale, code, {});
  }
  // Adds it `times` times to the values before they are scaled. It has the scale's shape.
  Factor& shift_by(const char* name, const at::Tensor& offset, int times = 1);

  const Dtype& dtype() const { return *dtype_; }
  const char* name() const { return name_; }
  // That of the values.
  c10::SymIntArrayRef shape() const { return shape_; }
  const c10::SymInt& outer() const { return shape_[shape_.size() - (side_ == kLeft ? 2 : 1)]; }
  const c10::SymInt& inner() const { return shape_[shape_.size() - (side_ == kLeft ? 1 : 2)]; }
  bool is_integer() const { return dtype_->name.starts_with("int"); }
  bool is_quantized() const { return dtype_->bits <= 8; }
  bool has_scale() const { return scale_.defined(); }
  bool has_packed_scale() const { return has_scale() && scale_dtype_->bits == 64; }
  bool has_exponents() const { return has_scale() && scale_dtype_->bits == 8; }
  // Whether rows() can divide it.
  bool has_separate_rows() const { return outer_block_ <= 1 && (side_ == kRight || packs_inner_); }

  // The others are for the stream.
  Factor matrix_of(int64_t group) const;
  Factor rows(int64_t begin, int64_t count) const;
  // [..., outer, count] in float32, with the offsets and with scales that vary along the inner dimension.
  at::Tensor panel(int64_t begin, int64_t count) const;
  // The scales that panel() leaves out, as [..., outer or 1, 1]. Undefined if there are none.
  at::Tensor outer_scales() const;
  // The offsets within packed scales, in the same shape.
  at::Tensor packed_offsets() const { return as_grid(codes::offset_in(scale_)); }

 private:
  bool read_layout(c10::SymIntArrayRef sizes, Blocks blocks);
  // How many of `size` values share each of `count` scales: 0 for all, and -1 if they do not fit.
  int64_t block_for(const c10::SymInt& size, const c10::SymInt& count, int64_t wanted) const;
  // A tensor of the scale's shape as [..., outer or 1, inner blocks].
  at::Tensor as_grid(const at::Tensor& scales) const;

  Side side_;
  const char* name_;
  at::Tensor stored_, scale_, offset_;
  const Dtype* dtype_;
  const Dtype* scale_dtype_ = nullptr;
  c10::SymDimVector shape_;
  bool is_stack_;
  bool packs_inner_ = true;
  bool has_pairs_ = false;
  int offset_times_ = 1;
  // 0 where one scale serves the whole dimension.
  int64_t outer_block_ = 0, inner_block_ = 0;
};

// The right factors of all groups: one stack, or one matrix for each.
class GroupFactors {
 public:
  GroupFactors(const char* name, at::TensorList weights, std::optional<int64_t> code = {});

  // The lists are empty, or hold one tensor for each weight.
  GroupFactors& scale_by(const char* name, at::TensorList scales, std::optional<int64_t> code = {});
  GroupFactors& shift_by(const char* name, at::TensorList offsets);

  bool is_stack() const { return all.size() == 1 && all[0].shape().size() == 3; }
  c10::SymInt count() const { return is_stack() ? all[0].shape()[0] : std::ssize(all); }
  Factor operator[](int64_t group) const { return is_stack() ? all[0].matrix_of(group) : all[group]; }
  // The group's part of a list that goes with the weights, such as the biases. Undefined for an empty list.
  at::Tensor part_of(at::TensorList tensors, int64_t group) const;

  std::vector<Factor> all;
};

}  // namespace anypu::vendor_ops
