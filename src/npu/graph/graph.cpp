#include "npu/graph/graph.h"

#include <array>
#include <atomic>
#include <fstream>

#include <ATen/core/Tensor.h>

#include "base/text.h"
#include "npu/device/special_streams.h"
#include "npu/errors.h"
#include "npu/findings/findings.h"
#include "npu/kernels/alias.h"
#include "npu/rules/compile_mode.h"
#include "torch_compat/torch_version.h"

#if ANYPU_HAS_ACCELERATOR_GRAPHS
#include <ATen/core/GraphImplInterface.h>
#endif

namespace anypu::npu {
namespace {

// For each device.
std::array<std::atomic<int>, runtime::kMaxDevices> streams_of_graphs{};

void check_a_stream_is_left(int device) {
  const int held = streams_of_graphs[device];
  const bool is_certain = held >= chip().graph_limit;
  if (held < chip().stream_limit) return;
  note_finding({.rule = is_certain ? runtime::Rule::kStreamLimit : runtime::Rule::kDocumentedLimit,
                .operation = "NPUGraph.capture_begin",
                .card_does = c10::str("Each live graph holds a stream, and a card has ",
                                      is_certain ? chip().graph_limit : chip().stream_limit,
                                      is_certain ? " at most." : " unless its driver is recent."),
                .evidence = "hicann/runtime docs/zh/api_ref/06_stream_management.md; "
                            "vllm-project/vllm-ascend docs/source/faqs.md",
                .instead = "Capture fewer sizes or larger pieces, or reset the graphs that are not in use.",
                .error = {.module = ErrorModule::kPta,
                          .code = ErrorCode::kAcl,
                          .words = "error code is 207008. Stream resources are insufficient."}});
}

void check_pinned_memory_suits_graphs(int device) {
  if (!runtime_device(device).allocator().options().pinned_expandable) return;
  note_finding(
      {.rule = runtime::Rule::kBadSetting,
       .operation = "NPUGraph.capture_begin",
       .card_does = "A card captures no graph with pin_memory_expandable_segments:True.",
       .evidence = "Ascend/pytorch torch_npu/csrc/core/npu/NPUGraph.cpp",
       .instead = "Remove it from PYTORCH_NPU_ALLOC_CONF.",
       .error = {.module = ErrorModule::kPta,
                 .words = "ACLGraph capture is not supported when pin_memory_expandable_segments=True"}});
}

void doubt_online_compilation() {
  if (!is_compiling_online()) return;
  note_finding(
      {.rule = runtime::Rule::kUnconfirmedLimit,
       .operation = "NPUGraph.capture_begin",
       .card_does = "With jit_compile=True most operators run on older kernels, which cannot be captured.",
       .evidence = "Ascend/pytorch torch_npu/csrc/framework/OpCommand.cpp",
       .instead = "Call torch.npu.set_compile_mode(jit_compile=False) first."});
}

}  // namespace

void Graph::begin(runtime::PoolId pool, CaptureMode mode) {
  const runtime::Stream& stream = runtime::current_stream(runtime::current_device());
  TORCH_CHECK(!recording_, "This graph has been captured already. Reset it, or make a new one.",
              pta_error(ErrorCode::kValue));
  TORCH_CHECK(stream.id() != 0, "Graphs must be captured on a stream other than the default one.",
              pta_error(ErrorCode::kNotSupported));
  TORCH_CHECK(variable("TASK_QUEUE_ENABLE") != "2", "Graphs cannot be captured with TASK_QUEUE_ENABLE=2.",
              pta_error(ErrorCode::kNotSupported));
  check_not_external(stream, "NPUGraph.capture_begin");
  check_a_stream_is_left(stream.device());
  check_pinned_memory_suits_graphs(stream.device());
  doubt_online_compilation();
  auto recording = std::make_shared<Recording>(pool == runtime::PoolId() ? runtime::new_pool_id() : pool);
  recording->join(stream);
  runtime_device(stream.device()).allocator().retain_pool(recording->pool());
  recording_ = std::move(recording);
  origin_ = &stream;
  open_.emplace(stream.device(), mode);
}

void Graph::end() {
  TORCH_CHECK(recording_ && recording_->active(), "capture_end needs a capture_begin.",
              pta_error(ErrorCode::kValue));
  TORCH_CHECK(&runtime::current_stream(origin_->device()) == origin_,
              "A capture must end on the stream that it began on.", pta_error(ErrorCode::kValue));
  std::vector<const runtime::Stream*> unjoined = recording_->unjoined_streams();
  // A copy between devices brings in a stream of the other one, of which a card's capture knows nothing.
  std::erase_if(unjoined,
                [&](const runtime::Stream* stream) { return stream->device() != origin_->device(); });
  const bool is_right_thread = open_->may_end_on_this_thread();
  streams_held_ = static_cast<int>(recording_->stream_count());
  streams_of_graphs[origin_->device()] += streams_held_;
  open_.reset();
  recording_->finish();

  TORCH_CHECK(!recording_->close_condition(), "The capture ended inside a conditional node.",
              pta_error(ErrorCode::kValue));
  if (!is_right_thread) {
    note_runtime_refusal("NPUGraph.capture_end", "A card ends a capture only on the thread that began it.",
                         "feature/aclgraph/capture_model_utils.cc",
                         "End it there, or capture with capture_error_mode=\"relaxed\".", 107038);
  }
  if (unjoined.empty()) return;
  const bool is_collective = unjoined.front()->id() >= runtime::Device::kStreams;
  note_runtime_refusal(
      "NPUGraph.capture_end",
      c10::str("A card cannot end a capture whose stream has not waited for all the work of ",
               is_collective ? "a process group" : c10::str("stream ", unjoined.front()->id()), "."),
      "feature/aclgraph/context_aclgraph.cc",
      is_collective ? "Call wait() on each asynchronous call inside the capture."
                    : "Call current_stream().wait_stream(side) before the capture ends.",
      107025);
}

void Graph::begin_if(const at::Tensor& predicate) {
  const runtime::Stream& stream = runtime::current_stream(runtime::current_device());
  TORCH_CHECK(recording_ && Recording::of(stream) == recording_.get(),
              "capture_begin() must be called before begin_capture_to_if_node(), on the current stream.",
              pta_error(ErrorCode::kParam));
  TORCH_CHECK(predicate.device() == npu_device(origin_->device()), "Conditions must be on ",
              npu_device(origin_->device()), ", and not on ", predicate.device(),
              pta_error(ErrorCode::kParam));
  TORCH_CHECK(predicate.numel() == 1, "Conditions must be scalar tensors", pta_error(ErrorCode::kParam));
  TORCH_CHECK(predicate.scalar_type() == at::kBool, "Conditions must be bool tensors",
              pta_error(ErrorCode::kType));
  check_within_storage(predicate, "begin_capture_to_if_node");
  const auto flag = std::make_shared<bool>(false);
  FunctionWork decide([flag, value = alias_of(predicate)] {
    const KernelScope scope;
    *flag = value.item<bool>();
  });
  launch(stream, {.name = "graph condition", .accesses = {reads(predicate)}, .work = std::move(decide)});
  recording_->open_condition(flag);
}

void Graph::end_if() {
  TORCH_CHECK(recording_ && recording_->active() && recording_->close_condition(),
              "end_capture_to_conditional_node needs a begin_capture_to_if_node.",
              pta_error(ErrorCode::kParam));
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
  open_.reset();
  streams_of_graphs[origin_->device()] -= std::exchange(streams_held_, 0);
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
  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode mode) override {
    graph_.begin(pool, mode == at::GraphCaptureMode::Relaxed       ? CaptureMode::kRelaxed
                       : mode == at::GraphCaptureMode::ThreadLocal ? CaptureMode::kThreadLocal
                                                                   : CaptureMode::kGlobal);
  }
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
