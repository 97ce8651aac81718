#include "bindings/submodule.h"
#include "vendor_ops/afd/holder.h"
#include "vendor_ops/afd/polling.h"

namespace anypu::bindings {
namespace {

namespace afd = vendor_ops::afd;

afd::ScheduleContextHolder make_holder(int32_t mode, uint32_t sessions, uint32_t batches, uint32_t batch_size,
                                       uint32_t choices, uint32_t experts, uint32_t to_ffn,
                                       uint32_t to_attention, uint64_t ffn_window, uint64_t ffn_bytes,
                                       uint64_t attention_window, uint64_t attention_bytes) {
  return {{sessions, batches, batch_size, choices, experts, to_ffn, to_attention, mode},
          {ffn_window, ffn_bytes},
          {attention_window, attention_bytes}};
}

const Submodule kAfdBindings("npu", [](py::module_& module) {
  using Holder = afd::ScheduleContextHolder;
  py::class_<Holder>(module, "ScheduleContextHolder")
      .def(py::init(&make_holder))
      .def("init", &Holder::init)
      .def("context_tensor", &Holder::context_tensor)
      .def("stop_schedule", &Holder::stop_schedule)
      .def("describe", &Holder::describe);
  module.def("stop_polling", &afd::stop_polling);
});

}  // namespace
}  // namespace anypu::bindings
