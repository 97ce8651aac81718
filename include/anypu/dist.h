#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

#include "anypu/device.h"

namespace c10d {
class ProcessGroup;
}

namespace anypu::dist {

// Borrowed for the length of a call. Null means the default group.
using Group = c10d::ProcessGroup*;

struct InitOptions {
  // One back end's name. Empty picks backend(), or the CPU's if that one is not linked in.
  std::string backend;
  // For joining, and for each collective.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

// Joins the job that torchrun, mpirun or srun started, or makes a job of one, and makes the local
// rank's device current. Blocks until all ranks have come. If there is a default group, it is kept.
// Neither function may run while another thread is in this namespace.
void init(const InitOptions& options = {});
// The same with a group that the caller made, whose ownership is then shared.
void init(const c10::intrusive_ptr<c10d::ProcessGroup>& group);
// Lets go of the default group that C++ set. Does nothing if there is none.
void shutdown();

// The queries are thread-safe and never communicate. They ask the default group, then the launcher.

// Whether a launcher started this process, or the default group has several ranks.
bool is_distributed();
int rank();
int world_size();
int local_rank();
int local_world_size();

// The c10d back end for a device. `with_cpu` adds one for CPU tensors, as in "cpu:gloo,npu:hccl".
std::string backend(OptionalDevice which = {}, bool with_cpu = false);

// Every member of a group must call the same collectives in the same order, from one thread at a time.
// Each returns a new tensor on its argument's device, outside autograd, ready on the current stream.
// Each blocks until all members have called, and throws on all of them if their arguments disagree.
// `check = false` skips that comparison, which costs one small exchange.

enum class ReduceOp { kSum, kMean, kMax, kMin };

// Keeps the dtype, except that a mean of integers is float64 and a sum of booleans is int64.
at::Tensor all_reduce(const at::Tensor& x, ReduceOp op = ReduceOp::kMean, Group group = nullptr,
                      bool check = true);
// Stacks the members' tensors along a new first dimension.
at::Tensor all_gather(const at::Tensor& x, Group group = nullptr, bool check = true);
// `src` defaults to the group's first member. It is a global rank in groups made by torch.distributed,
// and a rank within the group otherwise.
at::Tensor broadcast(const at::Tensor& x, std::optional<int> src = {}, Group group = nullptr,
                     bool check = true);
void barrier(Group group = nullptr);

// Runs `body` on each host's first rank (or on rank 0 alone), and then on the others. They wait for as
// long as it lives, and throw if it throws or dies. `body` must not call the collectives above.
void main_process_first(const std::function<void()>& body, bool local_only = true);

}  // namespace anypu::dist
