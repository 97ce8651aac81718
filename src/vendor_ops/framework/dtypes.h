#pragma once

#include <optional>
#include <span>
#include <string_view>

#include <ATen/core/Tensor.h>

// The vendor's dtypes, from data/dtypes.tsv. An argument that names one holds its code, or PyTorch's.
namespace anypu::vendor_ops {

struct Dtype {
  // The dtype of a tensor that holds such values.
  at::ScalarType stored() const { return is_packed() ? packed_in : torch; }
  // PyTorch lacks it, so tensors of another dtype carry it.
  bool is_packed() const { return packed_in != at::ScalarType::Undefined; }
  // How many values one element of such a tensor holds.
  int64_t per_element() const { return is_packed() ? 8 * c10::elementSize(packed_in) / bits : 1; }

  std::string_view name;
  int64_t code;
  int bits;
  at::ScalarType torch;
  at::ScalarType packed_in;
};

std::span<const Dtype> dtypes();

// Null if the vendor has no such dtype.
const Dtype* find_dtype(std::string_view name);
const Dtype* find_dtype(int64_t code);

// Throws, naming the argument, unless the code stands for a dtype that PyTorch has.
at::ScalarType torch_dtype(int64_t code, std::string_view argument);

// The tensor itself if it is float32 already, so never write to the result.
at::Tensor as_float(const at::Tensor& tensor);

}  // namespace anypu::vendor_ops
