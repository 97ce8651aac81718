#pragma once

#include <ATen/core/Tensor.h>

#include "vendor_ops/afd/context.h"

// Turns the raw addresses of a context into tensors. A card would fault, or corrupt memory, where these
// throw.
namespace anypu::vendor_ops::afd {

// At the call. The program may free a window while the call is queued, so this notes what is live now.
void admit_context(const at::Tensor& context);

// On the stream, from the context's alias.
class ContextMemory {
 public:
  explicit ContextMemory(const at::Tensor& alias);

  // The start of the area, which must lie in one live block.
  at::Tensor view(const char* name, Area area, c10::IntArrayRef shape, at::ScalarType dtype = at::kInt) const;
  // The same, where the kernel also checks the size that the context states.
  at::Tensor sized_view(const char* name, Area area, c10::IntArrayRef shape) const;

  Context& context;
};

// Flags are written without any order on purpose, so the sanitizer leaves the tensor's whole block out.
void hide_from_sanitizer(const at::Tensor& tensor);

// The live block of the device that holds these bytes, or null. It is left out in the same way.
void* claim_window(int device, Area area);

}  // namespace anypu::vendor_ops::afd
