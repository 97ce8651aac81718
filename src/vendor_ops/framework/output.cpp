#include "vendor_ops/framework/output.h"

namespace anypu::vendor_ops {

Output Output::tensor(c10::SymIntArrayRef shape, at::ScalarType dtype) {
  return {.shape = c10::SymDimVector(shape), .dtype = dtype};
}

Output Output::like(const at::Tensor& model) {
  return model.defined() ? tensor(model.sym_sizes(), model.scalar_type()) : known(at::Tensor());
}

Output Output::list(std::vector<Output> members) {
  return {.kind = Kind::kList, .members = std::move(members)};
}

Output Output::known(c10::IValue value) { return {.kind = Kind::kValue, .value = std::move(value)}; }

Output Output::seed(int64_t otherwise) { return {.kind = Kind::kSeed, .value = otherwise}; }

Output Output::offset(int64_t otherwise) { return {.kind = Kind::kOffset, .value = otherwise}; }

}  // namespace anypu::vendor_ops
