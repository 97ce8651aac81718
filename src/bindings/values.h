#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/submodule.h"

namespace anypu::bindings {

// Takes None, a tensor, a number, a string or a sequence of integers.
inline c10::IValue to_ivalue(const py::handle& value) {
  if (value.is_none()) return {};
  if (THPVariable_Check(value.ptr())) return THPVariable_Unpack(value.ptr());
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::int_>(value)) return value.cast<int64_t>();
  if (py::isinstance<py::float_>(value)) return value.cast<double>();
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  return value.cast<std::vector<int64_t>>();
}

// The reverse.
inline py::object to_python(const c10::IValue& value) {
  if (value.isNone()) return py::none();
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isString()) return py::str(value.toStringRef());
  return py::cast(value.toIntVector());
}

}  // namespace anypu::bindings
