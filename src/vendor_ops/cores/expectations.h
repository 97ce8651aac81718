#pragma once

#include <initializer_list>

#include <ATen/core/Tensor.h>

// Checks for what a contract cannot say. An undefined tensor passes.
namespace anypu::vendor_ops {

void expect_shape(const char* name, const at::Tensor& tensor,
                  std::initializer_list<c10::SymDimVector> shapes);

// On the stream: its values lie in [least, end).
void expect_within(const char* name, const at::Tensor& indices, int64_t least, int64_t end);

}  // namespace anypu::vendor_ops
