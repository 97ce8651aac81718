#include <torch/csrc/autograd/python_variable.h>

#include "bindings/submodule.h"
#include "bindings/values.h"
#include "cuda_driver/devices.h"
#include "cuda_driver/functions.h"
#include "npu/compiled/compiled_kernel.h"
#include "npu/device/formats.h"
#include "npu/device/storage_parts.h"
#include "npu/findings/calls.h"
#include "npu/findings/findings.h"
#include "npu/kernels/executor.h"
#include "npu/profiler/profiler.h"
#include "npu/profiler/thread_profiling.h"
#include "npu/rules/compile_mode.h"
#include "runtime/runtime.h"

namespace anypu::bindings {
namespace {

// The vendor has these two as operators.
at::Tensor counted_cast(const at::Tensor& tensor, int code, int tile_bits) {
  at::Tensor result = npu::cast_format(tensor, code, tile_bits);
  npu::count_vendor_operator("npu::npu_format_cast");
  return result;
}

void counted_cast_in_place(const at::Tensor& tensor, int code, int tile_bits) {
  npu::cast_format_in_place(tensor, code, tile_bits);
  npu::count_vendor_operator("npu::npu_format_cast_");
}

void call_compiled(const npu::CompiledKernel& kernel, const py::args& given) {
  c10::SmallVector<c10::IValue, 12> arguments;
  for (const py::handle value : given) {
    if (THPVariable_Check(value.ptr())) {
      arguments.emplace_back(THPVariable_Unpack(value.ptr()));
    } else if (PyFloat_Check(value.ptr())) {
      arguments.emplace_back(value.cast<double>());
    } else {
      arguments.emplace_back(value.cast<int64_t>());
    }
  }
  kernel(arguments);
}

const Submodule kNpuTools("npu", [](py::module_& module) {
  py::class_<npu::CompiledKernel>(module, "CompiledKernel")
      .def_static("for_host", &npu::CompiledKernel::for_host)
      .def_static("for_gpu", &npu::CompiledKernel::for_gpu)
      .def("__call__", call_compiled);
  module.def("gpu_traits", [](int device) -> std::optional<std::array<int, 5>> {
    runtime::Runtime::get();
    if (!cuda_driver::cuLaunchKernel.exists()) return std::nullopt;
    const auto gpu = cuda_driver::GpuTraits::of(npu::kernel_device(device));
    return std::array{gpu.major, gpu.minor, gpu.processors, gpu.registers_per_processor,
                      gpu.threads_per_processor};
  });

  module.def("formats", [] {
    std::vector<std::pair<std::string_view, int>> codes;
    for (const npu::Format& format : npu::formats()) codes.emplace_back(format.name, format.code);
    return codes;
  });
  module.def("format_of", npu::format_of);
  module.def("cast_format", torch::wrap_pybind_function(counted_cast));
  module.def("cast_format_in_place", torch::wrap_pybind_function(counted_cast_in_place));
  module.def("format_metadata", [](const at::Tensor& tensor) {
    npu::TensorMetadata metadata;
    npu::store_format(tensor, metadata);
    return metadata;
  });
  module.def("restore_format", npu::restore_format);
  module.def("copy_format", npu::copy_format);
  module.def("move_storage_into", [](const at::Tensor& tensor, const at::Tensor& whole, int64_t offset) {
    npu::move_storage_into(tensor.storage(), whole.storage(), offset);
  });
  module.def("fills_storage", npu::fills_storage);
  module.def("physical_size", npu::physical_size);
  module.def("allow_internal_format", torch::wrap_pybind_function(npu::allow_internal_format));
  module.def("uses_compatible_impl", [] { return npu::uses_compatible_impl().load(); });

  module.attr("has_profiler_timeline") = npu::can_profile();
  py::class_<npu::ThreadProfiling>(module, "ThreadProfiling")
      .def(py::init())
      .def("install", &npu::ThreadProfiling::install);
  module.def("sync_debug_mode", [] { return npu::sync_debug_mode().load(); });
  module.def("set_sync_debug_mode", [](int mode) { npu::sync_debug_mode() = mode; });
});

}  // namespace
}  // namespace anypu::bindings
