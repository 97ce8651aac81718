#pragma once

#include <atomic>
#include <cstdint>

#include <ATen/core/dispatch/Dispatcher.h>

namespace anypu::npu {

// MKL leaves half of the vector width unused on AMD's Zen 5. There, a float32 product whose shape keeps
// coming back is computed by our own kernel instead, once that has given MKL's very bits on random operands
// of that shape. It belongs to one plan. Thread-safe.
class MatchingProduct {
 public:
  // For `mm.out` and `addmm.out`. With false nothing was written.
  bool try_compute(const c10::OperatorHandle& out_form, c10::ArrayRef<c10::IValue> arguments);

 private:
  struct Verdict {
    // MKL may add in another order on another number of threads.
    int32_t threads;
    // 0 if no length of run gives its bits.
    int32_t run;
  };

  std::atomic<Verdict> verdict_{Verdict{0, 0}};
};

}  // namespace anypu::npu
