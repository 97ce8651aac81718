#include <torch/csrc/jit/python/pybind_utils.h>

#include "bindings/submodule.h"
#include "vendor_ops/framework/contract.h"
#include "vendor_ops/framework/gradient.h"
#include "vendor_ops/framework/registry.h"
#include "vendor_ops/framework/samples.h"

namespace anypu::bindings {
namespace {

using vendor_ops::Overload;

vendor_ops::Call call_of(const Overload& overload, const py::dict& arguments) {
  return {&overload,
          torch::jit::createStackForSchema(overload.schema, py::args(),
                                           py::reinterpret_borrow<py::kwargs>(arguments), std::nullopt)};
}

py::list to_python(const vendor_ops::Values& values) {
  py::list objects;
  for (const c10::IValue& value : values) objects.append(torch::jit::toPyObject(value));
  return objects;
}

std::vector<std::string> arguments_that(const Overload& overload, bool (*test)(vendor_ops::Role)) {
  std::vector<std::string> names;
  for (int index = 0; index < std::ssize(overload.roles); ++index) {
    if (test(overload.roles[index])) names.push_back(overload.name_of(index));
  }
  return names;
}

bool can_be_split(const Overload& overload) {
  const auto& forms = overload.contract().forms;
  // A rule that is written by hand knows nothing of `out`.
  return (overload.definition.splits && !overload.fills_out()) ||
         std::ranges::any_of(forms, [](const auto& form) { return !form.split.empty(); });
}

py::list samples_of(const Overload& overload, const std::map<std::string, int64_t>& sizes) {
  py::list samples;
  for (const vendor_ops::Sample& sample : vendor_ops::samples_of(overload, sizes)) {
    py::dict arguments;
    py::list mistakes;
    for (const auto& [name, value] : sample.arguments)
      arguments[name.c_str()] = torch::jit::toPyObject(value);
    for (const auto& [name, value] : sample.mistakes)
      mistakes.append(py::make_tuple(name, torch::jit::toPyObject(value)));
    samples.append(py::make_tuple(arguments, mistakes));
  }
  return samples;
}

py::list splits_of(const Overload& overload, const py::dict& arguments) {
  py::list splits;
  for (const auto& split : vendor_ops::splits_of(call_of(overload, arguments))) {
    splits.append(py::make_tuple(py::dict(py::cast(split.arguments)), split.results, split.counted_by));
  }
  return splits;
}

void bind_overload(py::module_& module) {
  py::class_<Overload, std::unique_ptr<Overload, py::nodelete>>(module, "Overload")
      .def_readonly("name", &Overload::name)
      .def_property_readonly("old_names", [](const Overload& self) { return self.row.old_names; })
      .def_property_readonly(
          "launched_as",
          [](const Overload& self) { return self.traceable ? self.traceable->name() : self.name; })
      .def_property_readonly("is_composed", [](const Overload& self) { return !!self.definition.compose; })
      .def_property_readonly("gradient", [](const Overload& self) { return self.definition.gradient; })
      .def_property_readonly(
          "written", [](const Overload& self) { return arguments_that(self, vendor_ops::is_written); })
      .def_property_readonly("on_host",
                             [](const Overload& self) {
                               return arguments_that(self, [](auto role) {
                                 return role == vendor_ops::Role::kHost || role == vendor_ops::Role::kLengths;
                               });
                             })
      .def_property_readonly("only_allocates", &Overload::only_allocates)
      .def_property_readonly("communicates", &Overload::communicates)
      .def_property_readonly("is_offered", vendor_ops::is_offered)
      .def_property_readonly("can_be_split", can_be_split)
      .def("samples", torch::wrap_pybind_function(samples_of))
      .def("splits", torch::wrap_pybind_function(splits_of))
      .def("empty_results", torch::wrap_pybind_function([](const Overload& self, const py::dict& arguments) {
             return to_python(vendor_ops::empty_results(call_of(self, arguments)));
           }));
}

const Submodule vendor_ops_bindings("vendor_ops", [](py::module_& module) {
  bind_overload(module);
  module.attr("PARTIAL") = vendor_ops::Split::kPartial;
  module.def("overloads", &vendor_ops::overloads, py::return_value_policy::reference);
  module.def("withdraw", &vendor_ops::withdraw);
  module.def("reinstate", &vendor_ops::reinstate);
  module.def("bits_of_dtype", torch::wrap_pybind_function([](int64_t code) {
               const vendor_ops::Dtype* dtype = vendor_ops::find_dtype(code);
               TORCH_CHECK(dtype != nullptr && dtype->bits > 0, "There is no dtype with the code ", code);
               return dtype->bits;
             }));
  module.def("dtype_codes", [] {
    py::dict codes;
    for (const vendor_ops::Dtype& dtype : vendor_ops::dtypes()) codes[py::cast(dtype.name)] = dtype.code;
    return codes;
  });
});

}  // namespace
}  // namespace anypu::bindings
