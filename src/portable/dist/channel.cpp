#include "portable/dist/channel.h"

#include <algorithm>
#include <future>

#include <ATen/ops/empty.h>

#include "base/interrupt.h"
#include "portable/dist/main_first.h"

namespace anypu::portable {
namespace {

// Every back end can move bytes, whatever dtypes it lacks.
at::Tensor as_bytes(const at::Tensor& x) { return x.as_strided({x.numel()}, {1}).view(at::kByte); }

}  // namespace

Channel::Channel(const char* operation, dist::Group group)
    : operation_(operation), group_(group ? GroupPtr::reclaim_copy(group) : default_group()) {
  TORCH_CHECK(!MainFirst::is_active(), "dist.", operation,
              " was called inside main_process_first, where the ranks do not run together. Move it out of "
              "the block.");
  TORCH_CHECK(group_ || dist::world_size() == 1, "dist.", operation, ": this is one of ", dist::world_size(),
              " ranks, but there is no process group. Call dist.init() first.");
  if (group_) served_ = group_->getDeviceTypes();
}

c10::Device Channel::carrier(c10::Device home) const {
  const auto serves = [&](c10::DeviceType type) {
    return std::ranges::count(served_, type, &c10::Device::type) > 0;
  };
  if (size() == 1 || served_.empty() || serves(home.type())) return home;
  return serves(c10::kCPU) ? c10::Device(c10::kCPU) : anypu::device(served_.front().type());
}

void Channel::finish(const c10::intrusive_ptr<c10d::Work>& work, c10::Device carrier) const {
  if (!work) return;
  // Gloo's own wait is deaf to Ctrl-C.
  if (!served_.empty() && group_->getBackend(carrier.type())->getBackendName() == "gloo") {
    const auto done = std::make_shared<std::promise<void>>();
    const std::future<void> finished = done->get_future();
    work->getFuture()->addCallback([done](c10::ivalue::Future&) { done->set_value(); });
    wait_interruptibly([&] { return finished.wait_for(kInterruptPeriod) == std::future_status::ready; });
  }
  work->wait();
}

at::Tensor Channel::gather(const at::Tensor& x) const {
  if (size() == 1) return x.unsqueeze(0).clone();
  const c10::Device via = carrier(x.device());
  std::vector<int64_t> shape = x.sizes().vec();
  shape.insert(shape.begin(), size());
  const at::Tensor result = at::empty(shape, x.options().device(via));
  if (x.numel() > 0) {
    std::vector<at::Tensor> inputs{as_bytes(x.to(via))};
    std::vector<std::vector<at::Tensor>> outputs{as_bytes(result).view({size(), -1}).unbind()};
    finish(group_->allgather(outputs, inputs), via);
  }
  return result.to(x.device());
}

at::Tensor Channel::broadcast(const at::Tensor& x, int root) const {
  const c10::Device via = carrier(x.device());
  const at::Tensor result = at::empty(x.sizes(), x.options().device(via));
  if (rank() == root) result.copy_(x);
  if (size() > 1 && x.numel() > 0) {
    std::vector<at::Tensor> tensors{as_bytes(result)};
    finish(group_->broadcast(tensors, {.rootRank = root}), via);
  }
  return result.to(x.device());
}

at::Tensor Channel::reduce(const at::Tensor& scratch, c10d::ReduceOp::RedOpType op) const {
  if (size() == 1 || scratch.numel() == 0) return scratch;
  const c10::Device via = carrier(scratch.device());
  const at::Tensor result = scratch.to(via);
  std::vector<at::Tensor> tensors{result.view({-1})};
  finish(group_->allreduce(tensors, {.reduceOp = op}), via);
  return result.to(scratch.device());
}

}  // namespace anypu::portable
