#include "bindings/submodule.h"
#include "npu/handles.h"
#include "npu/ipc/shared_event.h"
#include "npu/ipc/shared_storage.h"

namespace anypu::bindings {
namespace {

const Submodule kNpuSharing("npu", [](py::module_& module) {
  module.def("lend_storage", &npu::lend_storage);
  module.def("receive_storage", &npu::receive_storage);
  module.def("collect_returned_storages", &npu::collect_returned_storages);
  module.def("has_vendor_limits", [] { return npu::chip().has_kernel_list; });
  py::class_<npu::SharedEvent>(module, "SharedEvent")
      .def(py::init<>())
      .def(py::init<npu::SharedFile::Address>())
      .def("address", &npu::SharedEvent::address)
      .def("record", &npu::SharedEvent::record)
      .def("block", &npu::SharedEvent::block)
      .def("query", &npu::SharedEvent::query)
      .def("synchronize", &npu::SharedEvent::synchronize);
});

}  // namespace
}  // namespace anypu::bindings
