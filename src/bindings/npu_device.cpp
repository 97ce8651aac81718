#include <torch/csrc/Event.h>
#include <torch/csrc/Stream.h>

#include "anypu/npu.h"
#include "base/error.h"
#include "bindings/chip_class.h"
#include "bindings/submodule.h"
#include "enable/enable.h"
#include "npu/device/autograd_threads.h"
#include "npu/device/event_clock.h"
#include "npu/device/hf32.h"
#include "npu/device/special_streams.h"
#include "npu/device/start_checks.h"
#include "npu/executors/cuda/gpus.h"
#include "npu/handles.h"
#include "npu/kernels/executor.h"
#include "npu/kernels/generator.h"
#include "npu/launch/hold.h"
#include "npu/planner/meta_plan.h"
#include "npu/planner/plan.h"
#include "runtime/streams/host_queue.h"

namespace anypu::bindings {
namespace {

using runtime::Runtime;

void bind_npu_lifetime(py::module_& module) {
  module.def("enable", &npu::enable_with);
  module.def("is_enabled", &npu::is_enabled);
  module.def("memory_is_on_host", [] { return npu::executor().abilities.memory_is_on_host; });
  module.def("check_gpu_is_available", torch::wrap_pybind_function(npu::gpu::check_available));
  module.def("start", [] { Runtime::get(); });
  module.def("note_starting_call", &npu::note_starting_call);
  module.def("note_use_after_fork", torch::wrap_pybind_function(npu::note_use_after_fork));
  module.def("started", &Runtime::started);
  module.def("in_bad_fork", &Runtime::in_bad_fork);
  module.def("prepare_exit", &Runtime::prepare_exit);
  module.def("ended_with_unseen_failure", &Runtime::ended_with_unseen_failure);
  module.def("fail_at_exit", &Runtime::fail_at_exit);
  module.def("drain", &Runtime::drain);
  module.def("settle_autograd_threads", &npu::settle_autograd_threads,
             py::call_guard<py::gil_scoped_release>());
  module.def("error_line", [](int part, int code) {
    return error_line(static_cast<ErrorModule>(part), static_cast<ErrorCode>(code));
  });
  module.def("error_label", [](int code) { return error_label(static_cast<ErrorCode>(code)); });
}

void bind_npu_devices(py::module_& module) {
  bind_chip_class(module);
  module.def("chip", &npu::chip, py::return_value_policy::reference);
  module.def("capacity", [] { return Runtime::settings().capacity(); });
  module.def("allows_hf32", &npu::allows_hf32);
  module.def("allow_hf32", &npu::allow_hf32);
  module.def("device_count", &Runtime::device_count);
  module.def("current_device", &runtime::current_device);
  module.def("set_device", [](int index) {
    runtime::check_device_index(index);
    runtime::set_current_device(index);
  });
  module.def("default_generator", &npu::default_generator);
  module.def("current_stream_id", [](int index) { return runtime::current_stream(index).id(); });
  // torch.Event's own method refuses instances of subclasses.
  module.def("elapsed_time", [](const py::handle& start, const py::handle& end) {
    TORCH_CHECK_TYPE(THPEvent_Check(start.ptr()) && THPEvent_Check(end.ptr()), "elapsed_time takes an event");
    return reinterpret_cast<THPEvent*>(start.ptr())
        ->event.elapsedTime(reinterpret_cast<THPEvent*>(end.ptr())->event);
  });
  module.def("recorded_time", [](const py::handle& event) {
    TORCH_CHECK_TYPE(THPEvent_Check(event.ptr()), "recorded_time takes an event");
    return npu::recorded_time(reinterpret_cast<THPEvent*>(event.ptr())->event);
  });
  module.def("stream_count", [](int index) { return npu::runtime_device(index).stream_count(); });
  module.def("stream_priority", [](c10::Stream stream) { return npu::runtime_stream(stream).priority(); });
  module.def("stream_handle",
             [](c10::Stream stream) { return reinterpret_cast<uintptr_t>(&npu::runtime_stream(stream)); });
}

void bind_npu_special_streams(py::module_& module) {
  module.def("create_external_stream", [] {
    return reinterpret_cast<uintptr_t>(&npu::create_external_stream(runtime::current_device()));
  });
  module.def("destroy_external_stream", &npu::destroy_external_stream);
  module.def("stream_id_of_handle",
             [](int index, uintptr_t handle) { return npu::stream_of_handle(index, handle).id(); });
  module.def("refuse_for_external_stream", &npu::refuse_for_external_stream);
  module.def("next_sync_launch_stream_id",
             [](int index) { return npu::next_sync_launch_stream(index).id(); });
}

void bind_npu_test_aids(py::module_& module) {
  py::class_<npu::Hold>(module, "Hold")
      .def(py::init([](double seconds) { return npu::Hold(std::chrono::duration<double>(seconds)); }))
      .def("release", &npu::Hold::release);
  module.def("allow_running_on_caller", &runtime::allow_running_on_caller);
  module.def("races", [] { return Runtime::get().races(); });
  module.def("restart_meta_audit", [](bool on) {
    py::dict found;
    for (const auto& [name, audit] : npu::restart_meta_audit(on))
      found[name.c_str()] = py::make_tuple(audit.agreed, audit.unplanned, audit.differences);
    return found;
  });
  module.def("dispatch_counters", [] {
    const npu::DispatchCounters& counters = npu::dispatch_counters();
    return std::map<std::string, int64_t>{
        {"plans_from_shapes", counters.plans_from_shapes}, {"plans_from_meta", counters.plans_from_meta},
        {"plans_from_runs", counters.plans_from_runs},     {"plans_from_trials", counters.plans_from_trials},
        {"copied_outputs", counters.copied_outputs},       {"cached_plans", counters.cached_plans}};
  });
}

const Submodule kNpuDevice("npu", [](py::module_& module) {
  bind_npu_lifetime(module);
  bind_npu_devices(module);
  bind_npu_special_streams(module);
  bind_npu_test_aids(module);
});

}  // namespace
}  // namespace anypu::bindings
