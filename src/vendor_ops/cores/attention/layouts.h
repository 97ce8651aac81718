#pragma once

#include <string_view>

#include <ATen/core/Tensor.h>

// A layout is a word with a letter for each dimension: Batch, Sequence, the Number of heads and their Depth.
// H is N and D in one, and T is the tokens of all sequences, which then form a batch of 1.
namespace anypu::vendor_ops::attention {

struct Extent {
  c10::SymInt batch, heads, length, width;
};

// Under H, either `heads` or `width` must be known. The other is then what divides H, rounded down.
Extent extent_of(const at::Tensor& tensor, std::string_view layout, const c10::SymInt& heads,
                 const c10::SymInt& width = 0);

c10::SymDimVector shape_in(std::string_view layout, const Extent& extent);

// Both throw a Refusal that names the tensor.
void expect_rank(const char* name, const at::Tensor& tensor, std::string_view layout);
void expect_shape(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape);

// A view as [batch, heads, length, width].
at::Tensor by_heads(const at::Tensor& tensor, std::string_view layout, int64_t heads);

}  // namespace anypu::vendor_ops::attention
