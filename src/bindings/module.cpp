#include <utility>
#include <vector>

#include "bindings/submodule.h"

namespace anypu::bindings {
namespace {

auto& submodules() {
  static std::vector<std::pair<const char*, void (*)(py::module_&)>> all;
  return all;
}

}  // namespace

Submodule::Submodule(const char* name, void (*bind)(py::module_&)) { submodules().emplace_back(name, bind); }

}  // namespace anypu::bindings

PYBIND11_MODULE(_C, root) {
  for (const auto& [name, bind] : anypu::bindings::submodules()) {
    py::module_ submodule = root.def_submodule(name);
    bind(submodule);
  }
}
