#pragma once

#include <vector>

#include <torch/csrc/Export.h>
#include <torch/csrc/profiler/combined_traceback.h>
#include <torch/csrc/utils/pybind.h>

namespace torch {

// PyTorch's own header for this includes a JSON library that its packages leave out.
TORCH_PYTHON_API std::vector<pybind11::object> py_symbolize(std::vector<CapturedTraceback*>& to_symbolize);

}  // namespace torch
