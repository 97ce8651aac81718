#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "torch_compat/torch_version.h"

namespace anypu::torch_compat {

// Before, split_group knows only NCCL.
inline constexpr bool kSplitsAnyBackend = ANYPU_TORCH_AT_LEAST(2, 9);

#if ANYPU_TORCH_AT_LEAST(2, 9)
using c10d::Backend;
using c10d::Work;
using OptionsWithRanks = c10d::Backend::Options;
#else
class Backend : public c10d::Backend {
 public:
  using c10d::Backend::Backend;
  virtual c10::intrusive_ptr<Options> getBackendOptions() = 0;
  virtual void setTimeout(std::chrono::milliseconds timeout) = 0;
  virtual c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                                  const std::vector<int>& ranks,
                                                  const c10::intrusive_ptr<Options>& options) = 0;
};

class Work : public c10d::Work {
 public:
  using c10d::Work::Work;
  virtual void blockCurrentStream() = 0;
};

struct OptionsWithRanks : c10d::Backend::Options {
  using Options::Options;
  std::vector<uint64_t> global_ranks_in_group;
};
#endif

// In 2.7 most calls do not say, and their callers wait for the work that is returned.
template <typename CallOptions>
bool will_wait_at_once(const CallOptions& options) {
  if constexpr (requires { options.asyncOp; }) return !options.asyncOp;
  return false;
}

inline void set_global_ranks(c10d::Backend::Options& options, const std::vector<int64_t>& ranks) {
  if (auto* with_ranks = dynamic_cast<OptionsWithRanks*>(&options))
    with_ranks->global_ranks_in_group.assign(ranks.begin(), ranks.end());
}

}  // namespace anypu::torch_compat
