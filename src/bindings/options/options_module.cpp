// The command line checks its options with the runtime's parser, without the second that importing PyTorch
// takes.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/chip_class.h"
#include "runtime/report/device_uses.h"
#include "runtime/report/fit.h"
#include "runtime/report/report_file.h"
#include "runtime/report/tally.h"
#include "runtime/settings/settings.h"
#include "runtime/settings/source_place.h"

namespace py = pybind11;
namespace runtime = anypu::runtime;

PYBIND11_MODULE(_options, module) {
  py::class_<runtime::Option>(module, "Option", py::module_local())
      .def_readonly("name", &runtime::Option::name)
      .def_readonly("placeholder", &runtime::Option::placeholder)
      .def_readonly("help", &runtime::Option::help)
      .def_readonly("is_list", &runtime::Option::is_list)
      .def_property_readonly("variable", &runtime::Option::variable_name);
  module.attr("OPTIONS") = std::vector(runtime::options().begin(), runtime::options().end());
  module.attr("MAX_DEVICES") = runtime::kMaxDevices;
  module.def("run_name", [] { return runtime::run_name(); });
  // Paths cross as bytes, since they need not be UTF-8.
  module.def("project_root", [] { return py::bytes(runtime::project_root()); });
  module.def("fit_table", [](const std::string& folder, bool has_failed) {
    return py::bytes(runtime::fit_table_of_folder(folder, has_failed));
  });
  module.def("read_expectations", runtime::read_expectations);
  py::class_<runtime::Tally>(module, "Tally", py::module_local())
      .def(py::init<std::string, int64_t, std::optional<std::string>>(), py::arg("path"),
           py::arg("offset") = 0, py::arg("test") = py::none())
      .def("summary", &runtime::Tally::summary, py::arg("tests") = 0)
      .def("unmet", &runtime::Tally::unmet);
  anypu::bindings::bind_chip_class(module);
  module.def("device_uses", [] {
    std::vector<std::tuple<int, int, py::bytes, uint64_t>> uses;
    for (const runtime::DeviceUse& use : runtime::device_uses())
      uses.emplace_back(use.card, use.process, use.process_name, use.reserved_bytes);
    return uses;
  });
  module.def("chips", [] { return std::vector(anypu::chip::chips().begin(), anypu::chip::chips().end()); });
  py::class_<runtime::Settings>(module, "Settings", py::module_local())
      .def(py::init(&runtime::read_settings))
      .def_readonly("devices", &runtime::Settings::devices)
      .def_readonly("chip", &runtime::Settings::chip)
      .def_property_readonly("capacity", &runtime::Settings::capacity)
      .def_property_readonly("baseline",
                             [](const runtime::Settings& self) { return py::bytes(self.baseline_path); })
      .def_property_readonly("reports",
                             [](const runtime::Settings& self) {
                               return std::vector<py::bytes>(self.reports.begin(), self.reports.end());
                             })
      .def("begin_reports", [](const runtime::Settings& self) { runtime::update_report_files(self.reports); })
      .def_readonly("dry_run", &runtime::Settings::dry_run)
      .def_readonly("on_gpu", &runtime::Settings::on_gpu);
}
