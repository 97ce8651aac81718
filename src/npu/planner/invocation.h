#pragma once

#include <c10/util/SmallVector.h>

#include "npu/kernels/operator_info.h"
#include "npu/launch/launch.h"

namespace anypu::npu {

// Everything about a call that can decide whether it is valid and what shapes it returns.
using Signature = c10::SmallVector<int64_t, 64>;

// Where a tensor stands among the arguments.
struct Position {
  int argument;
  // Its place in a list, or -1.
  int element;
  // The first operand on the same storage, which may be this one.
  int storage_owner;
  bool written;
  bool on_host;
  // It is the very tensor that its storage owner is. Kernels tell that from a mere view.
  bool repeats_owner = false;
};

struct Operand : Position {
  const at::Tensor* tensor;
};

// One call of an operator, taken apart. It borrows the arguments.
struct Invocation {
  Invocation(const OperatorInfo& info, c10::ArrayRef<c10::IValue> arguments);

  // Throws PyTorch's error for tensors on more than one device.
  void check_devices() const;
  Signature signature() const { return encode(/*with_sizes=*/true); }
  // The signature without sizes. Calls of one family pass or fail a kernel's dtype checks together.
  Signature family() const { return encode(/*with_sizes=*/false); }
  // Of the operands on the device.
  Accesses accesses() const;
  std::optional<Draw> draw() const;

  const OperatorInfo& info;
  c10::ArrayRef<c10::IValue> arguments;
  c10::SmallVector<Operand, 6> operands;
  int device = -1;
  // An operand that is not where the others are, if any.
  const at::Tensor* stray = nullptr;

 private:
  void add_operand(const at::Tensor& tensor, int argument, int element);
  void find_shared_storages();
  Signature encode(bool with_sizes) const;
  void encode_value(const c10::IValue& value, bool with_sizes, Signature& words) const;

  bool shares_storage_ = false;
};

}  // namespace anypu::npu
