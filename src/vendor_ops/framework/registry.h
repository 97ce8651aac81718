#pragma once

#include "vendor_ops/framework/overload.h"

namespace anypu::vendor_ops {

// Gives PyTorch every operator that has a Define and was not registered yet. A name that the program has
// defined already stays the program's.
void register_operators();

// These last as long as the process. The two searches throw for an operator that anypu lacks.
std::vector<const Overload*> overloads();
const Overload& find_overload(std::string_view name);
const Overload& find_overload(const Schema& row);

// Whether the name is anypu's now, and not the program's.
bool is_offered(const Overload& overload);

// Takes anypu's overloads of a name, such as "npu::npu_rms_norm", away from PyTorch, so that the program can
// define its own. Returns whether there were any.
bool withdraw(std::string_view name);
// Brings them back, unless the program still has a definition of that name.
void reinstate(std::string_view name);

}  // namespace anypu::vendor_ops
