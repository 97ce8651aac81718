#pragma once

#include <ATen/core/Tensor.h>

// PyTorch exports this function and does not install its header.
namespace at::native {

// result = beta * result + alpha * mat1 @ mat2. Either operand may be transposed.
TORCH_API void mkldnn_matmul(const Tensor& mat1, const Tensor& mat2, const Tensor& result, float beta,
                             float alpha);

}  // namespace at::native
