#include "bindings/submodule.h"
#include "npu/faults/faults.h"

namespace anypu::bindings {
namespace {

const Submodule kFaults("npu", [](py::module_& module) {
  py::class_<npu::Fault, std::shared_ptr<npu::Fault>>(module, "Fault")
      .def(py::init([](int kind, int device, const std::string& operation, int64_t after, int64_t count,
                       int64_t element, std::optional<int> bit) {
        auto fault = std::make_shared<npu::Fault>();
        fault->kind = npu::Fault::Kind(kind);
        fault->device = device;
        fault->operation = operation;
        fault->after = after;
        fault->count = count;
        fault->element = element;
        fault->bit = bit;
        npu::arm_fault(fault);
        return fault;
      }))
      .def("disarm", npu::disarm_fault)
      .def("fired", [](const npu::Fault& fault) { return fault.fired.load(); });
});

}  // namespace
}  // namespace anypu::bindings
