#include <torch/csrc/Stream.h>

#include "bindings/submodule.h"
#include "bindings/values.h"
#include "npu/device/storage_parts.h"
#include "npu/graph/external_event.h"
#include "npu/graph/graph.h"
#include "npu/graph/task_group.h"

namespace anypu::bindings {
namespace {

const Submodule kNpuGraphs("npu", [](py::module_& module) {
  using npu::runtime_stream;
  py::class_<npu::Graph>(module, "Graph")
      .def(py::init())
      .def("begin", [](npu::Graph& graph, runtime::PoolId pool,
                       int mode) { graph.begin(pool, static_cast<npu::CaptureMode>(mode)); })
      .def("end", &npu::Graph::end)
      .def("begin_if", &npu::Graph::begin_if)
      .def("end_if", &npu::Graph::end_if)
      .def("replay", &npu::Graph::replay)
      .def("reset", &npu::Graph::reset)
      .def("pool", &npu::Graph::pool)
      .def("dump", &npu::Graph::dump)
      .def("launches", [](const npu::Graph& graph) { return graph.captured("launches").names(); })
      .def("rebind",
           [](const npu::Graph& graph, size_t index, const std::string& argument, const py::handle& value) {
             graph.captured("rebind").rebind(index, argument, to_ivalue(value));
           });
  module.def("is_capturing", [] {
    if (!runtime::Runtime::started()) return false;
    const runtime::Stream& stream = runtime::current_stream(runtime::current_device());
    return stream.capture() != nullptr && !npu::is_updating(stream);
  });

  py::class_<npu::ExternalEvent>(module, "ExternalEvent")
      .def(py::init())
      .def("record", [](npu::ExternalEvent& event, c10::Stream on) { event.record(runtime_stream(on)); })
      .def("wait", [](npu::ExternalEvent& event, c10::Stream on) { event.wait(runtime_stream(on)); });

  const py::class_<npu::TaskGroup, std::shared_ptr<npu::TaskGroup>> handle(module, "TaskGroup");
  module.def("begin_task_group", [](c10::Stream on) { npu::begin_task_group(runtime_stream(on)); });
  module.def("end_task_group", [](c10::Stream on) { return npu::end_task_group(runtime_stream(on)); });
  module.def("begin_task_update", [](c10::Stream on, std::shared_ptr<npu::TaskGroup> group) {
    npu::begin_task_update(runtime_stream(on), std::move(group));
  });
  module.def("end_task_update", [](c10::Stream on) { npu::end_task_update(runtime_stream(on)); });
  module.def("drop_task_update", [](c10::Stream on) { npu::drop_task_update(runtime_stream(on)); });
  module.def("weak_alias_of", npu::weak_alias_of);
});

}  // namespace
}  // namespace anypu::bindings
