#include "vendor_ops/cores/attention/layouts.h"

#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops::attention {

Extent extent_of(const at::Tensor& tensor, std::string_view layout, const c10::SymInt& heads,
                 const c10::SymInt& width) {
  Extent extent{1, heads, 0, width};
  for (size_t dim = 0; dim < layout.size(); ++dim) {
    const c10::SymInt size = tensor.sym_size(dim);
    if (layout[dim] == 'B') extent.batch = size;
    if (layout[dim] == 'N') extent.heads = size;
    if (layout[dim] == 'S' || layout[dim] == 'T') extent.length = size;
    if (layout[dim] == 'D') extent.width = size;
    if (layout[dim] == 'H') (heads == 0 ? extent.heads : extent.width) = size / (heads == 0 ? width : heads);
  }
  return extent;
}

c10::SymDimVector shape_in(std::string_view layout, const Extent& extent) {
  c10::SymDimVector shape;
  for (const char letter : layout) {
    shape.push_back(letter == 'B'   ? extent.batch
                    : letter == 'N' ? extent.heads
                    : letter == 'D' ? extent.width
                    : letter == 'H' ? extent.heads * extent.width
                                    : extent.length);
  }
  return shape;
}

void expect_rank(const char* name, const at::Tensor& tensor, std::string_view layout) {
  ANYPU_EXPECT(tensor.dim() == std::ssize(layout), name, " must have ", layout.size(), " dimensions for ",
               layout, ", but has the shape ", tensor.sym_sizes());
}

void expect_shape(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape) {
  ANYPU_EXPECT(tensor.sym_sizes() == shape, name, " must have the shape ", shape, ", but has ",
               tensor.sym_sizes());
}

at::Tensor by_heads(const at::Tensor& tensor, std::string_view layout, int64_t heads) {
  if (layout == "BNSD") return tensor;
  c10::DimVector sizes{1, heads, 0, 0}, strides(4, 0);
  for (size_t dim = 0; dim < layout.size(); ++dim) {
    const size_t place =
        layout[dim] == 'T' ? 2 : std::min<size_t>(3, std::string_view("BNS").find(layout[dim]));
    sizes[place] = tensor.size(dim) / (layout[dim] == 'H' ? heads : 1);
    strides[place] = tensor.stride(dim);
    if (layout[dim] == 'H') strides[1] = sizes[3] * strides[3];
  }
  return tensor.as_strided(sizes, strides);
}

}  // namespace anypu::vendor_ops::attention
