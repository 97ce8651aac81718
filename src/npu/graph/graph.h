#pragma once

#include <ATen/core/Generator.h>

#include "npu/kernels/generator.h"
#include "npu/launch/launch.h"
#include "runtime/streams/capture.h"

namespace anypu::npu {

// What a capture has recorded. Replay runs the tasks in launch order, which is legal for any set of streams.
class Recording final : public runtime::Capture {
 public:
  using Capture::Capture;

  // Null unless the stream is being captured.
  static Recording* of(const runtime::Stream& stream) { return static_cast<Recording*>(stream.capture()); }

  void add(std::unique_ptr<runtime::Task> task, c10::ArrayRef<Access> accesses);
  // Before each replay `draw`, which belongs to a recorded task, is taken anew from the generator.
  void add_draw(RandomDraw* draw, std::optional<at::Generator> generator, int device);

  void replay(const runtime::Stream& stream);
  // The operators, a line each.
  std::string describe() const;

 private:
  struct Redraw {
    RandomDraw* target;
    std::optional<at::Generator> generator;
    int device;
  };
  struct Tasks {
    std::vector<std::unique_ptr<runtime::Task>> all;
    // Two streams may replay one graph, which is a race but must not be a crash.
    std::mutex running;
  };

  std::mutex recording_mutex_;
  // Apart from the rest, since a queued replay keeps it alive and generators may own Python objects.
  std::shared_ptr<Tasks> tasks_ = std::make_shared<Tasks>();
  std::vector<Redraw> redraws_;
  std::vector<runtime::Use> uses_;
  bool may_block_ = false;
};

// A sequence of launches that is recorded once and replayed with one call. Not thread-safe.
class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  ~Graph() { reset(); }

  // Captures the current stream. Memory comes from the pool, or with {0, 0} from a new one.
  void begin(runtime::PoolId pool);
  void end();
  // On the current stream.
  void replay();
  void reset();
  runtime::PoolId pool() const { return captured("pool").pool(); }
  void dump(const std::string& path) const;

 private:
  Recording& captured(const char* use) const;

  std::shared_ptr<Recording> recording_;
  const runtime::Stream* origin_ = nullptr;
};

}  // namespace anypu::npu
