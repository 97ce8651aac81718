// Launches that run Python on the stream's thread, and the Python type of a stream's failure.

#include <map>
#include <set>

#include "bindings/submodule.h"
#include "bindings/values.h"
#include "npu/findings/source_line.h"
#include "npu/kernels/alias.h"
#include "npu/launch/launch.h"
#include "runtime/streams/failure.h"

namespace anypu::bindings {
namespace {

// Calls a function with keywords, its tensors replaced by aliases. Every wait for a stream releases the GIL,
// so the stream's thread can always get it.
class PythonWork final : public npu::Work {
 public:
  explicit PythonWork(const py::function& function)
      : function_(new py::function(function), [](const py::function* held) {
          // Work that is dropped during the interpreter's shutdown leaks its function.
          if (Py_IsInitialized() == 0) return;
          const py::gil_scoped_acquire gil;
          delete held;
        }) {}

  void bind(const std::string& argument, const c10::IValue& value) {
    if (!value.isTensor()) {
      arguments_[argument] = value;
      return;
    }
    const at::Tensor& tensor = value.toTensor();
    npu::check_within_storage(tensor, argument.c_str());
    const npu::KernelScope scope(/*inference=*/false);
    arguments_[argument] = tensor.is_cpu() ? npu::alias_of(tensor).clone() : npu::alias_of(tensor);
  }

  void execute(npu::RandomDraw /*numbers*/) override {
    const npu::KernelScope scope(/*inference=*/false);
    const py::gil_scoped_acquire gil;
    py::dict keywords;
    for (const auto& [argument, value] : arguments_) keywords[argument.c_str()] = to_python(value);
    try {
      (*function_)(**keywords);
    } catch (const py::error_already_set& error) {
      throw std::runtime_error(error.what());
    }
  }

  std::unique_ptr<Work> move_to_heap() override { return std::make_unique<PythonWork>(std::move(*this)); }

  std::unique_ptr<Work> rebound(std::string_view argument, const c10::IValue& value) const override {
    const auto old = arguments_.find(std::string(argument));
    TORCH_CHECK(old != arguments_.end(), name, " has no argument '", argument, "'");
    TORCH_CHECK(old->second.isTensor() == value.isTensor() &&
                    (!value.isTensor() || value.toTensor().dtype() == old->second.toTensor().dtype()),
                name, ": '", argument, "' must keep its type");
    auto copy = std::make_unique<PythonWork>(*this);
    copy->bind(old->first, value);
    return copy;
  }

 private:
  std::shared_ptr<const py::function> function_;
  std::map<std::string, c10::IValue> arguments_;
};

// On the current stream. `written` names the tensors that the function changes.
void launch_python(const std::string& name, const py::function& function, const py::dict& arguments,
                   const std::set<std::string>& written) {
  const runtime::Stream& stream = runtime::current_stream(runtime::current_device());
  PythonWork work(function);
  npu::Accesses accesses;
  for (const auto& [key, given] : arguments) {
    const char* argument = npu::intern(key.cast<std::string>());
    const c10::IValue value = to_ivalue(given);
    work.bind(argument, value);
    if (!value.isTensor() || (value.toTensor().is_cpu() && !written.contains(argument))) continue;
    TORCH_CHECK(value.toTensor().device() == npu::npu_device(stream.device()), name, ": '", argument,
                "' is on ", value.toTensor().device(), ", and not on the current device");
    accesses.push_back(npu::Access::of(value.toTensor(), written.contains(argument), argument));
  }
  npu::launch(stream, {.name = npu::intern(name),
                       .kind = npu::LaunchKind::kCallback,
                       .accesses = accesses,
                       .work = std::move(work)});
}

PyObject* device_failure_type = nullptr;

// PyTorch's own bindings raise the type that this names.
struct PythonDeviceFailure final : torch::PyTorchError {
  using PyTorchError::PyTorchError;
  PyObject* python_type() override { return device_failure_type; }
};

const Submodule kPythonLaunch("npu", [](py::module_& module) {
  module.def("launch_python", torch::wrap_pybind_function(launch_python));
  device_failure_type =
      py::register_exception<PythonDeviceFailure>(module, "DeviceFailure", PyExc_RuntimeError).ptr();
  runtime::set_failure_thrower([](const std::string& message) { throw PythonDeviceFailure(message); });
  module.def("failures", runtime::failures);
});

}  // namespace
}  // namespace anypu::bindings
