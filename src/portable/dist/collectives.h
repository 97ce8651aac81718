#pragma once

#include <optional>
#include <string>
#include <vector>

#include "anypu/dist.h"

// What the bindings need beyond the public collectives.
namespace anypu::portable {

struct Operand {
  at::Tensor tensor;
  bool check = true;
  // Made from Python numbers: the ranks settle on one dtype, which needs the check.
  bool weak = false;
};

at::Tensor all_reduce(const Operand& x, dist::ReduceOp op, dist::Group group);
at::Tensor all_gather(const Operand& x, dist::Group group);
at::Tensor broadcast(const Operand& x, std::optional<int> src, dist::Group group);

// The lengths may differ between ranks.
std::vector<std::string> all_gather_bytes(const std::string& bytes, dist::Group group);
// `make_bytes` runs on the source only.
std::string broadcast_bytes(const std::function<std::string()>& make_bytes, std::optional<int> src,
                            dist::Group group);

// Takes the place of a checked collective that this rank cannot make, so that the others throw too.
void refuse(dist::Group group);

}  // namespace anypu::portable
