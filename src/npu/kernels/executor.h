#pragma once

#include <memory>
#include <optional>

#include <ATen/SDPBackend.h>

#include "npu/kernels/generator.h"
#include "npu/kernels/operator_info.h"
#include "runtime/memory/host_memory.h"
#include "runtime/streams/executor.h"
#include "torch_compat/host_allocator.h"

namespace anypu::npu {

// FlashAttention takes heads whose width is a multiple of this.
inline constexpr int64_t kFlashWidthStep = 8;

// The arguments of scaled_dot_product_attention that decide which kernel runs it.
struct AttentionCall {
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  const std::optional<at::Tensor>& mask;
  double dropout;
  bool causal;
  std::optional<double> scale;
  bool grouped_heads;
};

// a @ b, or with an addend of the product's sizes, beta * addend + alpha * a @ b.
struct Multiplication {
  at::Tensor a, b, addend;
  double beta = 1, alpha = 1;
};

// A kernel that has looked at its operands' layouts once, and needs only their addresses from then on.
class PreparedKernel {
 public:
  virtual ~PreparedKernel() = default;
  // Takes the first elements of the result and of each operand, and the arguments that are not tensors in
  // their places. It needs no KernelScope.
  virtual void run(c10::ArrayRef<void*> addresses, c10::ArrayRef<c10::IValue> arguments) = 0;
};

// What the devices compute on. Each has a folder in executors/, and no other code asks which one it is.
// A process has one, which is never destroyed. Thread-safe.
class Executor {
 public:
  struct Abilities {
    // Otherwise only small ones run, and Meta kernels plan the others. See Note [Dry runs].
    bool runs_kernels;
    // Device memory is the host's, so the host's code can use it and other processes can map it.
    bool memory_is_on_host;
    // A task's work is done when the task returns, and not merely issued.
    bool finishes_with_task;
    // A kernel that meets an invalid value throws, and does not end the use of the device.
    bool survives_bad_values;
    // A second copy of a call's operands is cheap enough to make only to see an error sooner.
    bool has_room_for_trials;
  };

  explicit Executor(Abilities abilities) : abilities(abilities) {}
  virtual ~Executor() = default;

  // Makes its registrations with PyTorch, when the device is switched on.
  virtual void install() = 0;
  // Gives the runtime its memory and queues, at the device's first use.
  virtual std::unique_ptr<runtime::Executor> start(runtime::HostMemory& memory) = 0;

  // Where an npu device's memory lies, which is the device of its aliases.
  virtual c10::Device kernel_device(int index) const = 0;
  // The same for the task that is running on this thread.
  virtual c10::Device running_device() const = 0;
  // Whether it has a kernel for the operator, apart from the CPU's, which every executor can run.
  virtual bool has_own_kernel(const c10::OperatorHandle& op) const = 0;
  // What PyTorch would choose for its tensors of these shapes. It reads no memory.
  virtual at::SDPBackend choose_attention(const AttentionCall& call) const = 0;

  // The next five are for a task, in a KernelScope.
  // Replaces the aliases on the stack with the results. `op` is the operator or its `out=` form.
  virtual void call_kernel(const OperatorInfo& info, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                           RandomDraw numbers) const = 0;
  // Null unless it can. The aliases and the arguments, as the kernel has taken them before, outlive it.
  virtual std::unique_ptr<PreparedKernel> prepare(const OperatorInfo& info,
                                                  c10::ArrayRef<at::Tensor> operands,
                                                  const at::Tensor& result,
                                                  c10::ArrayRef<c10::IValue> arguments) const = 0;
  // Of matrices that have the result's dtype and are not empty. It sums in float32, and rounds once.
  virtual void multiply(const Multiplication& call, const at::Tensor& result) const = 0;
  // Between aliases, or an alias and a CPU tensor.
  virtual void copy(const at::Tensor& to, const at::Tensor& from) const = 0;
  // Waits until what the running task has issued is done.
  virtual void finish_issued_work() const = 0;

  // The calling thread is about to hand sizeable work to a stream.
  virtual void prepare_to_queue() const = 0;
  // The vendor's allow_hf32 flags have changed. Work that is already queued must not see that.
  virtual void use_hf32(bool in_products, bool in_convolutions) const = 0;
  // Pinned memory of its own, or null if it copies from any host memory equally well.
  virtual torch_compat::HostAllocator* host_allocator() const = 0;
  // Whether pinned memory that this thread asks for now is a kernel's, and not the program's.
  virtual bool kernel_is_pinning() const = 0;

  const Abilities abilities;
};

// Set once, before anything is registered.
extern Executor* chosen_executor;
inline Executor& executor() { return *chosen_executor; }

inline bool is_dry_run() { return !executor().abilities.runs_kernels; }
inline c10::Device kernel_device(int index) { return executor().kernel_device(index); }

}  // namespace anypu::npu
