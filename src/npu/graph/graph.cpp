#include "npu/graph/graph.h"

#include <fstream>

#include "base/text.h"
#include "npu/errors.h"
#include "torch_compat/torch_version.h"

#if ANYPU_HAS_ACCELERATOR_GRAPHS
#include <ATen/core/GraphImplInterface.h>
#endif

namespace anypu::npu {

void Graph::begin(runtime::PoolId pool) {
  const runtime::Stream& stream = runtime::current_stream(runtime::current_device());
  TORCH_CHECK(!recording_, "This graph has been captured already. Reset it, or make a new one.",
              pta_error(ErrorCode::kValue));
  TORCH_CHECK(stream.id() != 0, "Graphs must be captured on a stream other than the default one.",
              pta_error(ErrorCode::kNotSupported));
  TORCH_CHECK(variable("TASK_QUEUE_ENABLE") != "2", "Graphs cannot be captured with TASK_QUEUE_ENABLE=2.",
              pta_error(ErrorCode::kNotSupported));
  auto recording = std::make_shared<Recording>(pool == runtime::PoolId() ? runtime::new_pool_id() : pool);
  recording->join(stream);
  runtime_device(stream.device()).allocator().retain_pool(recording->pool());
  recording_ = std::move(recording);
  origin_ = &stream;
}

void Graph::end() {
  TORCH_CHECK(recording_ && recording_->active(), "capture_end needs a capture_begin.",
              pta_error(ErrorCode::kValue));
  TORCH_CHECK(&runtime::current_stream(origin_->device()) == origin_,
              "A capture must end on the stream that it began on.", pta_error(ErrorCode::kValue));
  recording_->finish();
}

Recording& Graph::captured(const char* use) const {
  TORCH_CHECK(recording_ && !recording_->active(), use, " needs a graph that has been captured.",
              pta_error(ErrorCode::kValue));
  return *recording_;
}

void Graph::replay() {
  Recording& recording = captured("replay");
  recording.replay(runtime::current_stream(origin_->device()));
}

void Graph::reset() {
  if (!recording_ || runtime::Runtime::in_bad_fork()) return;
  recording_->end();
  runtime_device(origin_->device()).allocator().release_pool(recording_->pool());
  recording_ = nullptr;
}

void Graph::dump(const std::string& path) const {
  std::ofstream file(path);
  for (const char* name : captured("debug_dump").names()) file << name << '\n';
  file.flush();
  TORCH_CHECK(file, "Cannot write ", path, pta_error(ErrorCode::kSystemCall));
}

#if ANYPU_HAS_ACCELERATOR_GRAPHS
namespace {

// What torch.accelerator.Graph is made of.
class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode /*mode*/) override { graph_.begin(pool); }
  void capture_end() override { graph_.end(); }
  // A recording can be replayed, and described, as it is.
  void instantiate() override {}
  void enable_debug_mode() override {}
  void replay() override { graph_.replay(); }
  void reset() override { graph_.reset(); }
  c10::MempoolId_t pool() const override { return graph_.pool(); }
  void debug_dump(const std::string& path) override { graph_.dump(path); }

 private:
  Graph graph_;
};

}  // namespace
#endif

void register_accelerator_graph() {
#if ANYPU_HAS_ACCELERATOR_GRAPHS
  at::GraphImplRegistry()->Register(
      "NPU", [](const at::GraphImplArgs& /*arguments*/) -> std::unique_ptr<at::GraphImplInterface> {
        return std::make_unique<AcceleratorGraph>();
      });
#endif
}

}  // namespace anypu::npu
