#include "npu/graph/graph.h"

#include <fstream>

#include "base/text.h"
#include "enable/enable.h"
#include "npu/errors.h"
#include "torch_compat/torch_version.h"

#if ANYPU_HAS_ACCELERATOR_GRAPHS
#include <ATen/core/GraphImplInterface.h>
#endif

namespace anypu::npu {

void Recording::add(std::unique_ptr<runtime::Task> task, c10::ArrayRef<Access> accesses) {
  const std::lock_guard lock(recording_mutex_);
  may_block_ |= task->may_block;
  tasks_->all.push_back(std::move(task));
  if (runtime::Runtime::sanitizer() == nullptr) return;
  for (const Access& access : accesses) uses_.push_back(access.as_use());
}

void Recording::add_draw(RandomDraw* draw, std::optional<at::Generator> generator, int device) {
  const std::lock_guard lock(recording_mutex_);
  redraws_.push_back({draw, std::move(generator), device});
}

void Recording::replay(const runtime::Stream& stream) {
  TORCH_CHECK(stream.capture() == nullptr, "A graph cannot be replayed inside a capture",
              pta_error(ErrorCode::kNotSupported));
  std::vector<std::pair<RandomDraw*, RandomDraw>> draws;
  draws.reserve(redraws_.size());
  for (const Redraw& redraw : redraws_)
    draws.emplace_back(redraw.target, draw_from(redraw.generator, redraw.device));

  auto replay = runtime::make_task([tasks = tasks_, draws = std::move(draws)] {
    const std::lock_guard lock(tasks->running);
    for (const auto& [target, draw] : draws) *target = draw;
    for (const auto& task : tasks->all) {
      try {
        task->run();
      } catch (const std::exception& error) {
        throw std::runtime_error(std::string(task->name) + ": " + error.what());
      }
    }
  });
  replay->may_block = may_block_;
  look_for_races(stream, "graph replay", uses_, /*collective=*/false);
  launch_task(stream, "graph replay", {}, std::move(replay));
  if (runtime::Runtime::operators_block()) stream.synchronize();
}

std::string Recording::describe() const {
  std::string text;
  for (const auto& task : tasks_->all) text.append(task->name).append("\n");
  return text;
}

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
  recording_->end();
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
  file << captured("debug_dump").describe() << std::flush;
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

const OnEnable kRegisterGraph([] {
  at::GraphImplRegistry()->Register(
      "NPU", [](const at::GraphImplArgs& /*arguments*/) -> std::unique_ptr<at::GraphImplInterface> {
        return std::make_unique<AcceleratorGraph>();
      });
});

}  // namespace
#endif

}  // namespace anypu::npu
