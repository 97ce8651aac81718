#pragma once

#include <span>
#include <string_view>

#include <ATen/core/ivalue.h>

namespace anypu::npu {

// A limit that the vendor documents and its code does not enforce.
struct DocumentedLimit {
  // With its overload, as the dispatcher names it.
  std::string_view operation;
  std::string_view limit;
  // The page of the vendor's table of supported APIs.
  std::string_view source;
  bool (*crossed)(c10::ArrayRef<c10::IValue> arguments);
};

std::span<const DocumentedLimit> documented_limits();

}  // namespace anypu::npu
