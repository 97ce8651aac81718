// The command line checks its options with the runtime's parser, without the second that importing PyTorch
// takes.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "runtime/report/report_file.h"
#include "runtime/settings/settings.h"

namespace py = pybind11;
namespace runtime = anypu::runtime;

PYBIND11_MODULE(_options, module) {
  py::class_<runtime::Option>(module, "Option", py::module_local())
      .def_readonly("name", &runtime::Option::name)
      .def_readonly("placeholder", &runtime::Option::placeholder)
      .def_readonly("help", &runtime::Option::help)
      .def_property_readonly("variable", &runtime::Option::variable_name);
  module.attr("OPTIONS") = std::vector(runtime::options().begin(), runtime::options().end());
  module.attr("MAX_DEVICES") = runtime::kMaxDevices;
  module.def("run_name", runtime::run_name);
  module.def("begin_report", [](const std::string& path) { runtime::update_report_file(path); });
  module.def("describe_devices", [] {
    const runtime::Settings settings = runtime::read_settings();
    return std::tuple(settings.devices, settings.chip->name, settings.capacity());
  });
  py::class_<runtime::Settings>(module, "Settings", py::module_local())
      .def(py::init(&runtime::read_settings))
      .def_readonly("devices", &runtime::Settings::devices)
      .def_readonly("on_gpu", &runtime::Settings::on_gpu);
}
