#include "npu/executors/cuda/attention_gate.h"

#include <array>
#include <atomic>
#include <utility>

#include "npu/errors.h"
#include "npu/kernels/library.h"
#include "npu/planner/run_operator.h"

namespace anypu::npu::gpu {
namespace {

struct Admissions {
  std::atomic<bool> ever{false};
  std::atomic<bool> traced{false};
};
std::array<Admissions, at::num_sdp_backends> admissions;
constinit thread_local at::SDPBackend admitted_next = at::SDPBackend::error;

class GatedAttention final : public c10::OperatorKernel {
 public:
  GatedAttention(at::SDPBackend kernel, bool backward) : kernel_(kernel), backward_(backward) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const Admissions& admitted = admissions[static_cast<size_t>(kernel_)];
    const bool passes =
        backward_ ? admitted.ever.load()
                  : std::exchange(admitted_next, at::SDPBackend::error) == kernel_ || admitted.traced;
    TORCH_CHECK_NOT_IMPLEMENTED(passes, "Could not run '", op.operator_name(),
                                "' on npu: only CUDA has it. Call scaled_dot_product_attention.",
                                ops_error(ErrorCode::kNotSupported));
    run_operator(operator_info(op), *stack);
  }

 private:
  at::SDPBackend kernel_;
  bool backward_;
};

}  // namespace

void admit_attention(at::SDPBackend kernel, bool traced) {
  admitted_next = kernel;
  if (kernel == at::SDPBackend::error) return;
  admissions.at(static_cast<size_t>(kernel)).ever = true;
  if (traced) admissions.at(static_cast<size_t>(kernel)).traced = true;
}

void register_gated_attention() {
  torch::Library& library = kernel_library();
  for (const auto& [kernel, name] : {std::pair{at::SDPBackend::flash_attention, "flash"},
                                     {at::SDPBackend::efficient_attention, "efficient"},
                                     {at::SDPBackend::cudnn_attention, "cudnn"}}) {
    for (const bool backward : {false, true}) {
      library.impl(
          c10::str("_scaled_dot_product_", name, "_attention", backward ? "_backward" : "").c_str(),
          torch::CppFunction::makeFromBoxedFunctor(std::make_unique<GatedAttention>(kernel, backward)));
    }
  }
}

}  // namespace anypu::npu::gpu
