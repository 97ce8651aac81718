#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include <ATen/core/Tensor.h>

namespace anypu::distributed {

// Host memory for GPU tensors. A group's collectives run one at a time, so they all use the same buffers, and
// a program that runs far ahead of its stream takes no more than one that does not. Thread-safe.
class StagingBuffers {
 public:
  c10::Storage get(size_t index, size_t bytes);

 private:
  std::mutex mutex_;
  std::vector<c10::Storage> buffers_;
};

// Contiguous stand-ins on the host, for tensors that the engine cannot use where they lie.
class Staging {
 public:
  // Returns the stand-in's memory. `tensor` is an alias. Without `buffers`, the memory is its own.
  void* add(at::Tensor tensor, bool reads, bool writes, StagingBuffers* buffers);
  void load() const;
  void store() const;

 private:
  struct Entry {
    at::Tensor tensor;
    at::Tensor stand_in;
    bool reads;
    bool writes;
  };
  std::vector<Entry> entries_;
};

}  // namespace anypu::distributed
