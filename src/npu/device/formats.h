#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

// The vendor's storage formats. Here a format is a tag on the memory: the bytes stay in PyTorch's layout.
namespace anypu::npu {

struct Format {
  std::string_view name;
  int code;
  // The plain format that it is a rearrangement of, which for a plain format is itself.
  int base;
};
const std::vector<Format>& formats();

int format_of(const at::Tensor& tensor);
// Returns the tensor itself, or a copy if its layout on a card would change.
at::Tensor cast_format(const at::Tensor& tensor, int code);
void cast_format_in_place(const at::Tensor& tensor, int code);
void copy_format(const c10::Storage& from, const c10::Storage& to);
// How many elements its storage would have on a card.
int64_t physical_size(const at::Tensor& tensor);

// While this is off, as it is at first, a cast to a private format gives the base format.
void allow_internal_format(bool allowed);

}  // namespace anypu::npu
