#pragma once

#include "npu/kernels/alias.h"
#include "npu/launch/work.h"
#include "vendor_ops/framework/group.h"
#include "vendor_ops/framework/overload.h"

namespace anypu::vendor_ops {

template <typename Function>
void for_each_tensor(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) function(value.toTensor());
  } else if (value.isTensorList()) {
    for (const c10::IValue& member : value.toListRef()) function(member.toTensor());
  }
}

// What one call does on its stream. It keeps aliases of device tensors, and copies of everything else.
class OperatorWork final : public npu::Work {
 public:
  // `results` is empty for an overload that fills `out`.
  OperatorWork(const Call& call, const Outputs& outputs, const Values& results, const Tensor& workspace);

  const Call& call() const { return call_; }
  void join(Group group) { group_ = std::move(group); }

  void execute(npu::RandomDraw numbers) override;
  void write_indices() const;
  std::unique_ptr<npu::Work> move_to_heap() override;
  std::unique_ptr<npu::Work> rebound(std::string_view argument, const c10::IValue& value) const override;
  // The other ranks must not wait for this one.
  void cancel(const std::string& why) override;

 private:
  void fill(Results results);

  Call call_;
  c10::SmallVector<Tensor, 4> results_;
  Group group_;
};

}  // namespace anypu::vendor_ops
