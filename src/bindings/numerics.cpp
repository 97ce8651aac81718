#include "anypu/check_matmul.h"
#include "base/instruction_set.h"
#include "bindings/submodule.h"
#include "corruption/core/detector.h"
#include "corruption/vendor_checksum.h"

namespace anypu::bindings {
namespace {

// Enumerations cross as their positions, and anomalies as tuples, which the Python side names.
py::tuple anomaly_tuple(const corruption::Anomaly& a) {
  return py::make_tuple(a.source, a.seconds, a.value, a.previous, a.mean, a.seen, a.learned);
}

py::object observe_gradient(corruption::Detector& detector, const std::string& source, double value,
                            double seconds) {
  const corruption::Observation observation = detector.observe(source, value, seconds);
  if (!observation.counted) return py::none();
  py::list alarm;
  for (const corruption::Anomaly& anomaly : observation.alarm) alarm.append(anomaly_tuple(anomaly));
  return py::make_tuple(anomaly_tuple(*observation.counted), alarm);
}

py::tuple check_matmul_released(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c,
                                int precision) {
  MatmulCheck check;
  {
    const py::gil_scoped_release release;
    check = check_matmul(a, b, c, precision < 0 ? std::nullopt : std::optional(MatmulPrecision(precision)));
  }
  return py::make_tuple(check.rows, check.columns, check.unchecked);
}

const Submodule kNumerics("numerics", [](py::module_& module) {
  using corruption::Detector;
  using corruption::DetectorSettings;
  module.def("widest_instruction_set", [] { return static_cast<int>(available_instruction_sets().back()); });
  module.def("use_instruction_set", [](int set) { use_instruction_set(InstructionSet(set)); });
  module.def("check_matmul", torch::wrap_pybind_function(check_matmul_released));
  module.def("matmul_checksum", torch::wrap_pybind_function_no_gil(corruption::matmul_checksum));

  py::class_<DetectorSettings>(module, "DetectorSettings")
      .def(py::init())
      .def("read", [](DetectorSettings& settings,
                      const std::string& text) { return corruption::read_detector_settings(text, settings); })
      .def_readonly("enable", &DetectorSettings::enable)
      .def_readonly("grad_sample_interval", &DetectorSettings::grad_sample_interval);
  py::class_<Detector>(module, "Detector")
      .def(py::init<const DetectorSettings&>())
      .def("observe", observe_gradient)
      .def("begin_checksum_period", &Detector::begin_checksum_period)
      .def("in_checksum_period", &Detector::in_checksum_period);
});

}  // namespace
}  // namespace anypu::bindings
