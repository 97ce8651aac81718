// Memory snapshots, as the dictionaries that PyTorch's viewer reads.

#include "bindings/python_traceback.h"
#include "bindings/submodule.h"
#include "npu/device/allocator.h"
#include "npu/device/sleep.h"
#include "npu/device/start_checks.h"
#include "npu/handles.h"

namespace anypu::bindings {
namespace {

using namespace py::literals;
using runtime::MemorySnapshot;

// Gives each dictionary its "frames", all at once since that is far quicker.
class FrameFiller {
 public:
  py::dict with_frames(py::dict entry, const std::shared_ptr<void>& context) {
    entry["frames"] = py::list();
    if (context) {
      entries_.push_back(entry);
      contexts_.push_back(context);
    }
    return entry;
  }
  void fill() {
    std::vector<torch::CapturedTraceback*> tracebacks;
    tracebacks.reserve(contexts_.size());
    for (const auto& context : contexts_)
      tracebacks.push_back(static_cast<torch::CapturedTraceback*>(context.get()));
    const auto frames = torch::py_symbolize(tracebacks);
    for (size_t i = 0; i < frames.size(); ++i) entries_[i]["frames"] = frames[i];
  }

 private:
  std::vector<py::dict> entries_;
  std::vector<std::shared_ptr<void>> contexts_;
};

uintptr_t as_number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

py::dict segment_dict(const MemorySnapshot::Segment& segment, FrameFiller& filler) {
  py::list blocks;
  size_t allocated = 0, active = 0, requested = 0;
  for (const MemorySnapshot::Piece& piece : segment.blocks) {
    const std::string_view state = piece.state;
    allocated += state == "active_allocated" ? piece.size : 0;
    active += state == "inactive" ? 0 : piece.size;
    requested += piece.requested;
    blocks.append(filler.with_frames(py::dict("address"_a = as_number(piece.address), "size"_a = piece.size,
                                              "requested_size"_a = piece.requested, "state"_a = state),
                                     piece.context));
  }
  return py::dict("device"_a = segment.stream->device(), "address"_a = as_number(segment.address),
                  "total_size"_a = segment.size, "allocated_size"_a = allocated, "active_size"_a = active,
                  "requested_size"_a = requested, "stream"_a = segment.stream->id(),
                  "segment_type"_a = segment.small ? "small" : "large", "segment_pool_id"_a = segment.pool,
                  "is_expandable"_a = segment.expandable, "frames"_a = py::list(), "blocks"_a = blocks);
}

py::dict step_dict(const MemorySnapshot::Step& step, FrameFiller& filler) {
  const auto microseconds =
      std::chrono::duration_cast<std::chrono::microseconds>(step.time.time_since_epoch());
  return filler.with_frames(
      py::dict("action"_a = step.action, "addr"_a = as_number(step.address), "size"_a = step.size,
               "stream"_a = step.stream->id(), "pool_id"_a = step.pool, "time_us"_a = microseconds.count()),
      step.context);
}

py::dict snapshot_of_all_devices() {
  FrameFiller filler;
  py::list segments;
  py::list traces;
  for (int device = 0; device < runtime::Runtime::device_count(); ++device) {
    const MemorySnapshot snapshot = npu::runtime_device(device).allocator().snapshot();
    for (const auto& segment : snapshot.segments) segments.append(segment_dict(segment, filler));
    py::list steps;
    for (const auto& step : snapshot.history) steps.append(step_dict(step, filler));
    traces.append(steps);
  }
  filler.fill();
  return py::dict("segments"_a = segments, "device_traces"_a = traces, "external_annotations"_a = py::list());
}

template <typename Change>
void for_each_allocator(Change change) {
  for (int device = 0; device < runtime::Runtime::device_count(); ++device)
    change(npu::runtime_device(device).allocator());
}

const Submodule kNpuSnapshot("npu", [](py::module_& module) {
  module.def("memory_snapshot", snapshot_of_all_devices);
  module.def("record_memory_history", [](size_t most_steps, bool with_frames) {
    for_each_allocator([&](auto& allocator) {
      allocator.record_history(most_steps, with_frames ? python_traceback : nullptr);
    });
  });
  module.def("set_allocator_options", npu::change_allocator_options);
  module.def("new_pool_id", runtime::new_pool_id);
  module.def("open_pool", [](int device, runtime::PoolId pool, bool lends, bool never_splits) {
    runtime::CachingAllocator& allocator = npu::runtime_device(device).allocator();
    allocator.retain_pool(pool);
    allocator.set_pool_habits(pool, lends, never_splits);
  });
  module.def("close_pool", [](int device, runtime::PoolId pool) {
    if (runtime::Runtime::in_bad_fork()) return;
    runtime::CachingAllocator& allocator = npu::runtime_device(device).allocator();
    allocator.set_pool_habits(pool, /*lends=*/false, /*never_splits=*/false);
    allocator.release_pool(pool);
    allocator.empty_pool(pool);
    npu::tell_owners_of_returned_segments();
  });
  module.def("give_pool_to", [](int device, runtime::PoolId pool, py::object owner) {
    // Its segments may outlive the pool and even the interpreter, so it is never released.
    const py::handle kept = owner.release();
    npu::give_pool_to(device, pool,
                      {[kept](int index, size_t bytes, uintptr_t address) {
                         const py::gil_scoped_acquire gil;
                         kept.attr("on_made")(index, bytes, address);
                       },
                       [kept](uintptr_t address) {
                         const py::gil_scoped_acquire gil;
                         kept.attr("on_returned")(address);
                       }});
  });
  module.def("set_asleep", torch::wrap_pybind_function(npu::set_asleep));
  module.def("copy_raw_bytes", npu::copy_raw_bytes);
  module.def("pool_users", [](int device, runtime::PoolId pool) {
    return npu::runtime_device(device).allocator().pool_users(pool);
  });
  module.def("exchange_thread_pool", npu::exchange_thread_pool);
});

}  // namespace
}  // namespace anypu::bindings
