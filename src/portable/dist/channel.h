#pragma once

#include <optional>
#include <vector>

#include "portable/dist/job.h"

namespace anypu::portable {

// Carries tensors of any device and dtype over a group, or over none in a job of one.
// Arguments are contiguous and left alone. Results are new, and on the argument's device.
class Channel {
 public:
  // `operation` is for error messages. Throws if the job has several ranks but no group.
  Channel(const char* operation, dist::Group group);

  const char* operation() const { return operation_; }
  const GroupPtr& group() const { return group_; }
  int rank() const { return group_ ? group_->getRank() : 0; }
  int size() const { return group_ ? group_->getSize() : 1; }
  std::vector<int> members() const { return group_ ? global_ranks(*group_) : std::vector{0}; }

  // Where a tensor from `home` travels: its own device if the group has a back end for it, else the
  // CPU, else the group's accelerator.
  c10::Device carrier(c10::Device home) const;

  at::Tensor gather(const at::Tensor& x) const;
  at::Tensor broadcast(const at::Tensor& x, int root) const;
  // May overwrite and return `scratch`, whose dtype the back end must be able to reduce.
  at::Tensor reduce(const at::Tensor& scratch, c10d::ReduceOp::RedOpType op) const;

 private:
  void finish(const c10::intrusive_ptr<c10d::Work>& work, c10::Device carrier) const;

  const char* operation_;
  GroupPtr group_;
  std::vector<c10::Device> served_;
};

}  // namespace anypu::portable
