#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace anypu::bindings {

// A static Submodule adds its bindings to anypu._C.<name>. Several may share a name.
struct Submodule {
  Submodule(const char* name, void (*bind)(pybind11::module_&));
};

}  // namespace anypu::bindings
