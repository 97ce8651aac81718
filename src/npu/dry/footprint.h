#pragma once

#include "npu/kernels/alias.h"
#include "npu/launch/launch.h"
#include "runtime/dry/ledger.h"

namespace anypu::npu {

using runtime::Certainty;

// Note [Dry runs]: the allocator and the streams work as ever, but only small allocations hold values. The
// others are addresses that nothing touches. Work on such memory is dropped, and its small results are made
// up: ones where they are floating, and else zeros. Work on small tensors runs, on made-up values too, so
// that `isfinite(loss)` and a loss scale come out as a healthy step's would. Each allocation knows which of
// its bytes are certain. That changes as the work runs and not when it is launched, because a collective's
// results depend on other ranks and a graph's on each replay.

// Whether a tensor of its own could hold values.
bool can_hold_values(at::ScalarType dtype, size_t bytes);

at::Scalar made_up_value(at::ScalarType dtype);

// The memory of one launch in a dry run. It is made at the launch, and the rest is for the launch's work.
class Footprint {
 public:
  // `name` is never freed. It is listed with the calling line if uncertain values reach the host.
  Footprint(const char* name, c10::ArrayRef<Access> accesses, bool host_reads = false);

  bool holds_values() const { return holds_values_; }
  // Of what the launch reads.
  Certainty certainty() const;
  Certainty certainty_of_floats() const;
  Certainty certainty_of_masks() const;
  // Whether computing it could change no decision of a program: it writes many floating values, and no
  // others.
  bool writes_only_bulk() const;

  // The work has run. Uncertain results are made finite.
  void note_computed(Certainty certainty) const;
  // It has not. What is updated keeps its values, and with `keeps_all` so does what is written.
  void make_up_results(bool keeps_all = false) const;
  // For a host that reads no result, but a shape. The last two call it.
  void list_read() const;
  // Replaces the first integer or boolean result.
  void apply(const Guess& guess) const;
  // Replaces all of them, if they and the integer operands hold values.
  void derive_indices(const Guess& guess) const;

 private:
  struct Part {
    at::Tensor tensor() const;
    Certainty certainty() const;
    // Returns whether it is the allocation's first write.
    bool note_write(Certainty certainty) const;
    void make_up() const;

    // Null for host memory, which is taken as known.
    runtime::Ledger::Entry allocation;
    char* first;
    TensorLayout layout;
    size_t bytes;
    Access::Mode mode;
    bool holds_values;
  };

  Certainty certainty_where(bool (*counts)(at::ScalarType)) const;

  const char* name_;
  // Null unless the host gets values.
  const char* line_ = nullptr;
  c10::SmallVector<Part, 4> parts_;
  bool holds_values_ = true;
};

}  // namespace anypu::npu
