#pragma once

#include <optional>

#include "npu/findings/capture_rules.h"
#include "npu/launch/recording.h"

namespace anypu::npu {

// A sequence of launches that is recorded once and replayed with one call. Not thread-safe.
class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  ~Graph() { reset(); }

  // Captures the current stream. Memory comes from the pool, or with {0, 0} from a new one.
  void begin(runtime::PoolId pool, CaptureMode mode = CaptureMode::kGlobal);
  void end();
  // During the capture. A replay runs what is launched between the two only if the predicate is true by then.
  void begin_if(const at::Tensor& predicate);
  void end_if();
  // On the current stream.
  void replay();
  void reset();
  runtime::PoolId pool() const { return captured("pool").pool(); }
  void dump(const std::string& path) const;
  // Throws, naming the use, unless a capture has ended.
  Recording& captured(const char* use) const;

 private:
  std::shared_ptr<Recording> recording_;
  const runtime::Stream* origin_ = nullptr;
  std::optional<OpenCapture> open_;
  // A card gives a graph a stream for each one that it captured.
  int streams_held_ = 0;
};

// Makes torch.accelerator.Graph work, where PyTorch has it.
void register_accelerator_graph();

}  // namespace anypu::npu
