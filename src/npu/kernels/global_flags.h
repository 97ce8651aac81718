#pragma once

#include <c10/core/ScalarType.h>

namespace anypu::npu {

// Note [Global flags]: kernels read these switches of PyTorch's when they run, and the switches are the whole
// process's. So they are part of a plan's signature, Python's setters wait for queued work before they change
// one, and a replay puts back those of its capture while the host waits.
struct GlobalFlags {
  static GlobalFlags current();
  void apply() const;
  int64_t as_word() const {
    return static_cast<int64_t>(default_dtype) << 3 | (mkldnn ? 4 : 0) | (deterministic ? 2 : 0) |
           (only_warns ? 1 : 0);
  }
  bool operator==(const GlobalFlags&) const = default;

  c10::ScalarType default_dtype;
  bool mkldnn;
  bool deterministic;
  bool only_warns;
};

}  // namespace anypu::npu
